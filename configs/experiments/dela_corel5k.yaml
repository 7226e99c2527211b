# DELA on the first fold of corel5k, with its published settings but stopped early. Minutes on a CPU.
extends: dela.yaml
title: DELA on the first fold of corel5k
datasets: [corel5k]
methods:
  DELA: dela
  MLP: {config: mlp, set: {selection.patience: null, trainer.max_epochs: 50}}
  Label frequency:
    set: {model.head.class_path: slp_lightning.experiments.label_frequency.LabelFrequency}
set: {selection.patience: 3, trainer.max_epochs: 14}
folds: [0]
