# R-BCE-Focal+LC: learned logit compensation (Guo and Wang 2021).
extends: [r_bce_focal.yaml]
model:
  loss:
    perturbation: {class_path: LC}
