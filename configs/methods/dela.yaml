# DELA (Hang and Zhang, 2022). The optimiser, the schedule and the epochs are the data recipe's.
model:
  head:
    class_path: DELA
    beta: ${preset.dela.beta}
    latent_size: ${preset.dela.latent_size}
    dropout: ${preset.dela.dropout}
    gate_lr_factor: ${preset.dela.gate_lr_factor}
  loss: {class_path: MultiLabelLoss, reduction: sum_labels}
