# dela.yaml for a CPU: small sets, early stopping, and a cap on the epochs that falls as the set grows.
extends: dela.yaml
title: DELA and its rivals on small sets
datasets:
  emotions: {config: emotions, set: {trainer.max_epochs: 30, selection.patience: 10, data.batch_size: 64}}
  flags: {config: flags, set: {trainer.max_epochs: 40, selection.patience: 10, data.batch_size: 32}}
  enron: {config: enron, set: {trainer.max_epochs: 20, selection.patience: 6}, folds: [0]}
  yeast: {config: yeast, set: {trainer.max_epochs: 20, selection.patience: 6}}
methods:
  DELA: dela
  LIFT: lift
  LLSF: llsf
  C2AE:
    # Its batch of 500 makes an epoch a few steps, and on the smallest sets a single one.
    config: c2ae
    set: {trainer.max_epochs: 60, selection.patience: 20}
    set_for: {emotions: {data.batch_size: 64}, flags: {data.batch_size: 32}}
  MPVAE: mpvae
  CLIF: clif
  PACA: paca
  MLP: mlp
  Label frequency:
    set: {model.head.class_path: slp_lightning.experiments.label_frequency.LabelFrequency}
