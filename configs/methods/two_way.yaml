# Two-way loss (Kobayashi 2023). It leaves the logits off-centre, so the thresholds must be free.
model:
  loss:
    class_path: MultiLabelLoss
    base: {class_path: TwoWay}
thresholds: {class_path: Global, low: 0.0, high: 1.0}
