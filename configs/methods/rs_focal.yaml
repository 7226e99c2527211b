# RS-Focal: class-aware sampling with the focal loss.
data:
  sampler: {class_path: ClassAware}
model:
  loss:
    class_path: MultiLabelLoss
    base: {class_path: Focal, scale: "${preset.focal_scale}"}
