# ERM: plain binary cross-entropy.
model:
  loss:
    class_path: MultiLabelLoss
