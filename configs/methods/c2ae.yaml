# C2AE (Yeh, Wu, Ko and Wang, 2017). The head supplies the whole objective. Give it about 100 epochs.
data: {batch_size: 500}  # the balance of the objective's terms depends on it
model:
  head: {class_path: C2AE, latent_ratio: 0.8, output_weight: 0.1}
  loss: {class_path: MultiLabelLoss}
  # The weight decay is the authors' 1e-3 for a sum over 500 rows. With their momentum of 0.99, small sets
  # learn little.
  optimizer: {class_path: torch.optim.RMSprop, lr: 1.0e-4, alpha: 0.9, momentum: 0.9, weight_decay: 2.0e-6}
  decay_biases: true
  schedule: {shape: step, warmup_steps: 0, warmup_epochs: 0, milestones: [], every: 1, factor: 0.98}
