# The best that we have measured on Reuters without a GPU, by out-of-fold scores.
extends: [../text_hybrid.yaml]
data: {class_path: Reuters, batch_size: 256}
model:
  encoder: {sentence: 0.7}
  head: {dropout: 0.4}
  loss:
    class_path: MultiLabelLoss
    perturbation: {class_path: SLP, log_proportion: true}
  optimizer: {labelwise_lr: 6.0}
trainer: {max_epochs: 20}
