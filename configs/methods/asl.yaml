# Asymmetric loss (Ridnik et al. 2021).
model:
  loss:
    class_path: MultiLabelLoss
    base: {class_path: ASL}
