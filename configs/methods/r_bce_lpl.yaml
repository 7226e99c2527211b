# R-BCE+LPL: logit perturbation by label (Li et al. 2022).
extends: [r_bce.yaml]
model:
  loss:
    perturbation: {class_path: LPL}
