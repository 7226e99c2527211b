# ZLPR (Su et al. 2022).
model:
  loss:
    class_path: MultiLabelLoss
    base: {class_path: ZLPR}
