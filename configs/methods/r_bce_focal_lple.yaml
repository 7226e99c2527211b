# R-BCE-Focal+LPLE: our reconstruction of class-level logit perturbation (Li et al. 2023).
extends: [r_bce_focal.yaml]
model:
  loss:
    perturbation: {class_path: LPLE}
