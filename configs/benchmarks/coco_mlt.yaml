# COCO-MLT with the settings of the SLP paper. It has no validation split, so the last epoch is kept.
extends: [_image.yaml]
preset: {mu: 0.2, kappa: 0.025, neg_scale: 2.0, v: 2}
data: {class_path: COCOMLT, batch_size: 32, epoch_like: {class_path: ClassAware}}
