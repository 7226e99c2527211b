# The best that we have measured on SemEval without a GPU: text.yaml, for three epochs.
extends: [../text.yaml]
data: {class_path: SemEval}
trainer: {max_epochs: 3}
