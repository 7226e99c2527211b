# Ablation: R-BCE-Focal+SLP(V) with variance alone.
extends: [r_bce_focal_slp_v.yaml]
model:
  loss:
    perturbation: {characteristics: [variance]}
