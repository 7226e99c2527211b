# RW: each label weighted by the square root of its inverse frequency.
model:
  loss:
    class_path: MultiLabelLoss
    weighting: {class_path: InverseFrequency}
