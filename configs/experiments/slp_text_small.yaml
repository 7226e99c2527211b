# slp_text.yaml for a CPU: the same methods and grids, on the features of a frozen MiniLM.
extends: slp_text.yaml
title: SLP on text, with a frozen encoder
datasets:
  Reuters: configs/cpu/reuters_frozen.yaml
  SemEval: configs/cpu/semeval_frozen.yaml
seeds: 3
