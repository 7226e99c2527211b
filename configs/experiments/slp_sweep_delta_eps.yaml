# The SLP paper's sweep of delta_eps. Every point is reported, and none is chosen.
title: SLP by delta_eps
datasets:
  VOC-MLT: voc_mlt
  COCO-MLT: coco_mlt
methods:
  R-BCE-Focal: r_bce_focal
  SLP(V):
    config: r_bce_focal_slp_v
    sweep: {preset.delta_eps: [1, 2, 3, 4, 5, 6]}
seeds: 5
metrics: [map, head/map, medium/map, tail/map]
