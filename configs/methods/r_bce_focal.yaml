# R-BCE-Focal: re-balanced weighting with the focal loss (Wu et al. 2020).
data:
  sampler: ${preset.sampler}
model:
  loss:
    class_path: MultiLabelLoss
    base: {class_path: Focal, scale: "${preset.focal_scale}"}
    weighting: {class_path: Rebalanced, mu: "${preset.mu}"}
