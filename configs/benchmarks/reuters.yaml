# Reuters-21578 with the settings of the SLP paper.
extends: [_text.yaml]
preset: {mu: 0.9}
data: {class_path: Reuters, batch_size: 32}
model:
  encoder: {name: google-bert/bert-base-cased}
