# slp_images.yaml for a CPU: the same methods on a frozen ResNet-50, and on as much of Pascal VOC as you have.
extends: slp_images.yaml
title: SLP on images, with a frozen encoder
datasets:
  VOC: configs/cpu/voc_frozen.yaml
set: {data.allow_partial: true, data.epoch_like: ClassAware}
seeds: 3
