# tmc2007 with the settings of the DELA paper.
extends: [_table.yaml]
preset:
  dela: {beta: 1.0e-3, latent_size: 64, dropout: 0.0, gate_lr_factor: 0.1}
data: {name: tmc2007}
model:
  encoder: {scaling: none}
  optimizer: {lr: 3.0e-3}
  schedule: {shape: step, every: 1, factor: 0.5}
trainer: {max_epochs: 30}
