# Your own texts, with no GPU and no download: a linear model on TF-IDF and the labels' names. Add --data.train FILE.
data: {class_path: TextFiles, batch_size: 256}
model:
  class_path: TextTask
  encoder: {class_path: TfidfEncoder}
  head: {class_path: SparseLinearHead}
  name_evidence: {class_path: NameEvidence}
  optimizer: {class_path: slp_lightning.tasks.LabelwiseAdamW}
  schedule: {shape: linear}
threshold_folds: 3
trainer: {max_epochs: 6}
