# slp_text.yaml for a CPU: the same methods, on the features of a frozen MiniLM.
extends: slp_text.yaml
title: SLP on text, with a frozen encoder
datasets:
  Reuters: configs/cpu/reuters_frozen.yaml
  SemEval: configs/cpu/semeval_frozen.yaml
grid: {model.optimizer.lr: [0.003, 0.01, 0.03]}
seeds: 3
