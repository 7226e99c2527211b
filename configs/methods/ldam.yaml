# LDAM (Cao et al. 2019), in its binary form.
model:
  loss:
    class_path: MultiLabelLoss
    perturbation: {class_path: LDAM}
