# PACA (Hang, Zhang and others, 2022). These settings are not confirmed to be the authors'.
model:
  head: {class_path: PACA, latent_size: 16, gamma: 10.0, dropout: 0.1}
  loss: {class_path: MultiLabelLoss, reduction: sum_labels, scale: 2.0}  # the scale is the paper's alpha
  optimizer: {class_path: torch.optim.Adam, lr: 1.0e-3, weight_decay: 1.0e-5}
  decay_biases: true
  schedule: {shape: constant, warmup_steps: 0, warmup_epochs: 0, milestones: [], every: null}
