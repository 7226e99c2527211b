# SemEval-2018 E-c on a CPU: a linear head on the features of a frozen MiniLM.
extends: [../benchmarks/semeval.yaml, _frozen_text.yaml]
model:
  optimizer: {lr: 0.01}
