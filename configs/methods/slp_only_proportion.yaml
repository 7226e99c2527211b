# Ablation: R-BCE-Focal+SLP(V) with proportion alone.
extends: [r_bce_focal_slp_v.yaml]
model:
  loss:
    perturbation: {characteristics: [proportion]}
