# DELA against its rivals on three of its paper's sets, for a CPU: the first fold, and early stopping.
# DELA has its published settings, and no method is tuned. Bring your copy of rcv1-s1: see docs/datasets.md.
extends: dela.yaml
title: DELA and its rivals on the paper's data
datasets: [rcv1_s1, corel5k, corel16k_s1]
methods:
  DELA: dela
  # These three are cheap, and need more epochs than the others.
  MLP: {config: mlp, set: {trainer.max_epochs: 200, selection.patience: 10}}
  C2AE: {config: c2ae, set: {trainer.max_epochs: 100, selection.patience: 20}}
  MPVAE: {config: mpvae, set: {trainer.max_epochs: 30, selection.patience: 6}}
  LLSF: llsf
  LIFT: lift
  CLIF: clif
  PACA: paca
set: {trainer.max_epochs: 14, selection.patience: 3}
folds: [0]
