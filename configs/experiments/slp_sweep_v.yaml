# The SLP paper's sweep of v. Every point is reported, and none is chosen.
title: SLP by v
datasets:
  VOC-MLT: voc_mlt
  COCO-MLT: coco_mlt
methods:
  R-BCE-Focal: r_bce_focal
  SLP(V):
    config: r_bce_focal_slp_v
    sweep: {preset.v: [0, 1, 2, 3, 4, 5]}
seeds: 5
metrics: [map, head/map, medium/map, tail/map]
