# ML-GCN (Chen, Wei, Wang and Guo, 2019), with one-hot labels unless model.head.label_vectors is set.
model:
  head: {class_path: MLGCN}
  loss: {class_path: MultiLabelLoss}
