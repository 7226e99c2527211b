# What the image benchmarks share: the settings of the SLP paper, and of Wu et al. (2020), whom it follows.
seed_everything: 0
preset:
  mu: 0.3
  focal_scale: 2.0
  class_balanced_scale: 1.0
  kappa: 0.01
  neg_scale: 5.0
  delta_eps: 3.0
  v: 3
  sampler: {class_path: ClassAware}
model:
  class_path: ImageTask
  # The rate below suits these weights. Others need another.
  encoder: {class_path: ResNet50Encoder, weights: IMAGENET1K_V1}
  head: {class_path: NeckHead}
  optimizer: {class_path: torch.optim.SGD, lr: 0.02, momentum: 0.9, weight_decay: 1.0e-4}
  decay_biases: true
  schedule: {shape: step, milestones: [5, 7], factor: 0.1, warmup_steps: 500, warmup_start: 0.3333}
thresholds: {class_path: Fixed}
trainer: {max_epochs: 8, gradient_clip_val: 35}
