# The best that we have measured on SemEval without a GPU. Its noisy labels call for shorter steps.
extends: [../text_hybrid.yaml]
data: {class_path: SemEval, batch_size: 256}
model:
  optimizer: {labelwise_lr: 2.0}
