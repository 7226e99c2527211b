# SLP(M) with the logarithm of the proportion, a variant of ours that relaxes fewer cells.
extends: [r_bce_focal_slp_m.yaml]
model:
  loss:
    perturbation: {log_proportion: true}
