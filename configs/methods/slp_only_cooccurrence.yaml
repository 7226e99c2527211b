# Ablation: R-BCE-Focal+SLP(V) with co-occurrence alone.
extends: [r_bce_focal_slp_v.yaml]
model:
  loss:
    perturbation: {characteristics: [cooccurrence]}
