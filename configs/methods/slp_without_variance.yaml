# Ablation: R-BCE-Focal+SLP(V) without variance.
extends: [r_bce_focal_slp_v.yaml]
model:
  loss:
    perturbation: {characteristics: [proportion, cooccurrence]}
