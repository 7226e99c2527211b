# LIFT (Zhang and Wu, 2015). It is fitted in one go, so the loss only scores the result.
model:
  head: {class_path: LIFT, ratio: 0.1}
  loss: {class_path: MultiLabelLoss}
