# DELA's feature perturbation with SLP's logit perturbation. Neither paper combines them.
model:
  head:
    class_path: DELA
    beta: ${preset.dela.beta}
    latent_size: ${preset.dela.latent_size}
    dropout: ${preset.dela.dropout}
    gate_lr_factor: ${preset.dela.gate_lr_factor}
  loss:
    class_path: MultiLabelLoss
    reduction: sum_labels
    perturbation: {class_path: SLP, delta_eps: "${preset.delta_eps}", v: "${preset.v}"}
