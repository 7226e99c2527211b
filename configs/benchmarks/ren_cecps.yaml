# Ren-CECps with the settings of the SLP paper, on a split of our own. Bring your copy: see docs/datasets.md.
extends: [_text.yaml]
data: {class_path: RenCECps, batch_size: 32}
model:
  encoder: {name: google-bert/bert-base-chinese}
