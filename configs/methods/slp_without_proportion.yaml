# Ablation: R-BCE-Focal+SLP(V) without proportion.
extends: [r_bce_focal_slp_v.yaml]
model:
  loss:
    perturbation: {characteristics: [variance, cooccurrence]}
