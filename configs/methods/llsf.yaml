# LLSF (Huang, Li, Huang and Wu, 2015). It is fitted in one go, so the loss only scores the result.
model:
  # The authors' alpha of 0.5 is too large for emotions and enron; this value is on their grid.
  head: {class_path: LLSF, alpha: 0.0625, beta: 0.5, gamma: 0.01}
  loss: {class_path: MultiLabelLoss}
