# VOC-MLT with a frozen SigLIP and the labels' names. Compare it with other image-text methods, not with a ResNet-50.
extends: [../image_names.yaml]
seed_everything: 0
data: {class_path: VOCMLT, batch_size: 32}
