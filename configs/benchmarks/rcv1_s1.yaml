# rcv1-s1 with the settings of the DELA paper. Bring your copy: see docs/datasets.md.
extends: [_table.yaml]
preset:
  dela: {beta: 1.0e-3, latent_size: 50, dropout: 0.7, gate_lr_factor: 1.0}
data: {name: rcv1_s1}
model:
  optimizer: {lr: 3.0e-3}
  schedule: {shape: step, every: 3, factor: 0.5, warmup_epochs: 2}
trainer: {max_epochs: 50}
