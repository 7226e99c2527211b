# delicious with the settings of the DELA paper.
extends: [_table.yaml]
preset:
  dela: {beta: 1.0, latent_size: 50, dropout: 0.0, gate_lr_factor: 1.0}
data: {name: delicious}
model:
  encoder: {scaling: none}
  optimizer: {lr: 1.0e-4}
trainer: {max_epochs: 200}
