# The SLP paper's ablation: R-BCE-Focal+SLP(V) without each characteristic, and with each alone.
title: What each of SLP's characteristics adds
datasets:
  VOC-MLT: voc_mlt
methods:
  All three: r_bce_focal_slp_v
  No SLP: r_bce_focal
  Without proportion: slp_without_proportion
  Without variance: slp_without_variance
  Without co-occurrence: slp_without_cooccurrence
  Only proportion: slp_only_proportion
  Only variance: slp_only_variance
  Only co-occurrence: slp_only_cooccurrence
seeds: 5
metrics: [map, head/map, medium/map, tail/map]
