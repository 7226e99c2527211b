# VOC-MLT with the settings of the SLP paper. It has no validation split, so the last epoch is kept.
extends: [_image.yaml]
data: {class_path: VOCMLT, batch_size: 32}
