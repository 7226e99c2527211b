# R-BCE+LC: learned logit compensation (Guo and Wang 2021).
extends: [r_bce.yaml]
model:
  loss:
    perturbation: {class_path: LC}
