# CLIF (Hang and Zhang, 2022). These settings are not confirmed to be the authors'.
model:
  head: {class_path: CLIF, embedding_size: 256, num_layers: 1, graph_weight: 1.0}
  loss: {class_path: MultiLabelLoss}
  optimizer: {class_path: torch.optim.Adam, lr: 1.0e-3, weight_decay: 1.0e-5}
  decay_biases: true
  schedule: {shape: constant, warmup_steps: 0, warmup_epochs: 0, milestones: [], every: null}
