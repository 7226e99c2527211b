# VOC-MLT with the settings of the SLP paper. It has no validation split, so the last epoch is kept.
extends: [_image.yaml]
# The warm-up and the milestones count on class-aware epochs, so every sampler's are made as long.
data: {class_path: VOCMLT, batch_size: 32, epoch_like: {class_path: ClassAware}}
