# mirflickr with the settings of the DELA paper. Bring your copy: see docs/datasets.md.
extends: [_table.yaml]
preset:
  dela: {beta: 1.0e-2, latent_size: 50, dropout: 0.0, gate_lr_factor: 1.0}
data: {name: mirflickr}
model:
  optimizer: {lr: 3.0e-3}
trainer: {max_epochs: 50}
