# R-BCE: re-balanced weighting (Wu et al. 2020).
data:
  sampler: ${preset.sampler}
model:
  loss:
    class_path: MultiLabelLoss
    weighting: {class_path: Rebalanced, mu: "${preset.mu}"}
