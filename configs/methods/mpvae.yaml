# MPVAE (Bai, Kong and Gomes, 2020). The head supplies the whole objective, its L2 penalty included.
model:
  head: {class_path: MPVAE, likelihood_weight: 0.5, ranking_weight: 10.0}
  loss: {class_path: MultiLabelLoss}
  optimizer: {class_path: torch.optim.Adam, lr: 1.0e-3, weight_decay: 0.0}
  decay_biases: false
  # The rate halves after each third of the authors' 200 epochs.
  schedule: {shape: step, warmup_steps: 0, warmup_epochs: 0, milestones: [], every: 67, factor: 0.5}
