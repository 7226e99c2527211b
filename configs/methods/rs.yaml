# RS: class-aware sampling (Shen et al. 2016).
data:
  sampler: {class_path: ClassAware}
model:
  loss:
    class_path: MultiLabelLoss
