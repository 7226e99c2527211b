# R-BCE-Focal+SLP(V): v sets the coefficient above which cells are made harder.
extends: [r_bce_focal.yaml]
model:
  loss:
    perturbation: {class_path: SLP, delta_eps: "${preset.delta_eps}", v: "${preset.v}"}
