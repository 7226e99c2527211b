# Your own images, with no GPU: each label attends to the patches of a frozen DINOv2, which sees each image once.
# Add --data.train FILE. The features take 100 kB an image; --model.encoder.grid 4 takes a quarter of that.
data: {class_path: ImageFiles, batch_size: 32}
model:
  class_path: ImageTask
  encoder: {class_path: VisionTransformerEncoder, name: facebook/dinov2-small, pooling: none, frozen: true}
  head: {class_path: AttentionHead}
  loss:
    class_path: MultiLabelLoss
    base: {class_path: Focal}
    weighting: {class_path: Rebalanced}
    perturbation: {class_path: SLP, relax: 0}
  optimizer: {class_path: torch.optim.AdamW, lr: 3.0e-3}
  schedule: {shape: cosine}
threshold_folds: 3
trainer: {max_epochs: 15}
