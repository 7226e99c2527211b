# Reuters on a CPU: a linear head on the features of a frozen MiniLM.
extends: [../benchmarks/reuters.yaml, _frozen_text.yaml]
model:
  optimizer: {lr: 0.03}
