# espgame with the settings of the DELA paper. Bring your copy: see docs/datasets.md.
extends: [_table.yaml]
preset:
  dela: {beta: 1.0, latent_size: 50, dropout: 0.0, gate_lr_factor: 10.0}
data: {name: espgame}
model:
  optimizer: {lr: 3.0e-3}
  schedule: {shape: step, every: 4, factor: 0.5}
trainer: {max_epochs: 50}
