# bookmarks with the settings of the DELA paper.
extends: [_table.yaml]
preset:
  dela: {beta: 1.0e-2, latent_size: 50, dropout: 0.0, gate_lr_factor: 1.0}
data: {name: bookmarks}
model:
  encoder: {scaling: none}
  optimizer: {lr: 1.0e-3}
  schedule: {shape: step, every: 2, factor: 0.5}
trainer: {max_epochs: 30}
