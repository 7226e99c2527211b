# Your own feature table: a small MLP. Add --data.train FILE.
data: {class_path: TableFiles, batch_size: 256}
model:
  class_path: TableTask
  encoder: {class_path: FeatureEncoder}
  head: {class_path: MLPHead, hidden: [512], dropout: 0.5, prior_bias: true}
  optimizer: {class_path: torch.optim.AdamW, lr: 3.0e-3}
selection: {patience: 6}
trainer: {max_epochs: 200}
