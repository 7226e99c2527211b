# A W&B sweep over SLP's two settings, judged on validation rows. It is not a config for `fit`.
# Put your own recipe in the place of demo.yaml, then: wandb sweep configs/sweeps/slp.yaml
project: slp_lightning
program: train.py
method: grid
metric: {name: val/map, goal: maximize}
parameters:
  preset.delta_eps: {values: [1, 2, 3, 4, 5, 6]}
  preset.v: {values: [0, 1, 2, 3, 4, 5]}
command:
  - ${interpreter}
  - ${program}
  - fit
  - --config
  - configs/demo.yaml
  - --config
  - configs/methods/r_bce_focal_slp_v.yaml
  - --config
  - configs/wandb.yaml
  - ${args}
