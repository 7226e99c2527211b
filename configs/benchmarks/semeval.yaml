# SemEval-2018 E-c with the settings of the SLP paper.
extends: [_text.yaml]
data: {class_path: SemEval, batch_size: 32}
