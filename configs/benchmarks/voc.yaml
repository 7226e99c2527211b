# All of Pascal VOC, with the settings that the SLP paper uses for VOC-MLT.
extends: [_image.yaml]
data: {class_path: PascalVOC, batch_size: 32}
selection: {monitor: val/map, patience: null}
thresholds: {class_path: PerLabel}
