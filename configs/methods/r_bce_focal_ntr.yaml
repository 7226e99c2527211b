# R-BCE-Focal+NTR: negative-tolerant regularisation (Wu et al. 2020).
extends: [r_bce_focal.yaml]
model:
  loss:
    perturbation: {class_path: NTR, kappa: "${preset.kappa}", neg_scale: "${preset.neg_scale}"}
