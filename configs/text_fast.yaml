# Your own texts, with no GPU and no download: a linear model on TF-IDF and the labels' names. Add --data.train FILE.
data: {class_path: TextFiles, batch_size: 384}
model:
  class_path: TextTask
  encoder: {class_path: TfidfEncoder}
  head: {class_path: SparseLinearHead}
  name_evidence: {class_path: NameEvidence, lr: 0.15}
  optimizer: {class_path: slp_lightning.tasks.LabelwiseAdamW, labelwise_lr: 4.0}
  schedule: {shape: linear}
thresholds: {class_path: PerLabel, min_positives: 150, calibrated: true}
threshold_folds: 3
trainer: {max_epochs: 6}
