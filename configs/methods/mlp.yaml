# A plain MLP with BCE, summed over the labels so that a recipe's weight decay means the same as for DELA.
model:
  head: {class_path: MLPHead}
  loss: {class_path: MultiLabelLoss, reduction: sum_labels}
