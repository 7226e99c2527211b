# R-BCE-Focal+SLP(M): cells above the mean coefficient are made harder.
extends: [r_bce_focal.yaml]
model:
  loss:
    perturbation: {class_path: SLP, delta_eps: "${preset.delta_eps}"}
