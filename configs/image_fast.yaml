# Your own images, with no GPU: a linear head on a frozen DINOv2, which sees each image once. Add --data.train FILE.
data: {class_path: ImageFiles, batch_size: 32}
model:
  class_path: ImageTask
  encoder: {class_path: VisionTransformerEncoder, name: facebook/dinov2-small, frozen: true}
  head: {class_path: LinearHead, prior_bias: true, dropout: 0.3}
  optimizer: {class_path: torch.optim.AdamW, lr: 2.0e-3}
  schedule: {shape: cosine}
threshold_folds: 3
trainer: {max_epochs: 15}
