# Focal loss (Lin et al. 2017).
model:
  loss:
    class_path: MultiLabelLoss
    base: {class_path: Focal, scale: "${preset.focal_scale}"}
