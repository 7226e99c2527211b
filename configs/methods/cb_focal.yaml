# CB-Focal: the focal loss with class-balanced weights (Cui et al. 2019).
model:
  loss:
    class_path: MultiLabelLoss
    base: {class_path: Focal, scale: "${preset.focal_scale}"}
    weighting: {class_path: ClassBalanced}
    scale: ${preset.class_balanced_scale}
