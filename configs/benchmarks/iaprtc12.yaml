# iaprtc12 with the settings of the DELA paper. Bring your copy: see docs/datasets.md.
extends: [_table.yaml]
preset:
  dela: {beta: 0.1, latent_size: 128, dropout: 0.0, gate_lr_factor: 1.0}
data: {name: iaprtc12}
model:
  optimizer: {lr: 3.0e-3}
  schedule: {shape: step, every: 8, factor: 0.5}
trainer: {max_epochs: 50}
