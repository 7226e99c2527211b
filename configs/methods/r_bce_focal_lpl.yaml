# R-BCE-Focal+LPL: logit perturbation by label (Li et al. 2022).
extends: [r_bce_focal.yaml]
model:
  loss:
    perturbation: {class_path: LPL}
