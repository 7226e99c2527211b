# Ablation: R-BCE-Focal+SLP(V) without co-occurrence.
extends: [r_bce_focal_slp_v.yaml]
model:
  loss:
    perturbation: {characteristics: [proportion, variance]}
