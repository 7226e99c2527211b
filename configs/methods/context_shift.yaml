# BCE with ContextShift: fewer labels given for their usual companion's sake, or missed without it.
model:
  loss:
    class_path: MultiLabelLoss
    perturbation: {class_path: ContextShift}
