# mediamill with the settings of the DELA paper. Bring your copy: see docs/datasets.md.
extends: [_table.yaml]
preset:
  dela: {beta: 1.0e-2, latent_size: 256, dropout: 0.1, gate_lr_factor: 1.0}
data: {name: mediamill}
model:
  optimizer: {lr: 3.0e-4}
  schedule: {shape: constant, warmup_epochs: 40}
trainer: {max_epochs: 250}
