# One logistic regression for each label.
model:
  head: {class_path: LinearHead, prior_bias: true}
  loss: {class_path: MultiLabelLoss, reduction: sum_labels}
