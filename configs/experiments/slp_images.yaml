# The SLP paper's tables for images, with ResNet-50 fine-tuned. It needs GPUs.
# These sets have no validation rows, so nothing is searched: delta_eps and v are the paper's.
title: SLP on images
datasets:
  VOC-MLT: voc_mlt
  COCO-MLT: coco_mlt
methods:
  ERM: erm
  RW: rw
  Focal: focal
  RS: rs
  RS-Focal: rs_focal
  ML-GCN: ml_gcn
  LDAM: ldam
  CB-Focal: cb_focal
  R-BCE: r_bce
  R-BCE-Focal: r_bce_focal
  R-BCE+NTR: r_bce_ntr
  R-BCE-Focal+NTR: r_bce_focal_ntr
  R-BCE+LC: r_bce_lc
  R-BCE-Focal+LC: r_bce_focal_lc
  R-BCE+LPL: r_bce_lpl
  R-BCE-Focal+LPL: r_bce_focal_lpl
  R-BCE+LPLE (reconstructed): r_bce_lple
  R-BCE-Focal+LPLE (reconstructed): r_bce_focal_lple
  CD ensemble (reconstructed): copy_decoupling_ensemble
  R-BCE+SLP(M): r_bce_slp_m
  R-BCE+SLP(V): r_bce_slp_v
  R-BCE-Focal+SLP(M): r_bce_focal_slp_m
  R-BCE-Focal+SLP(V): r_bce_focal_slp_v
seeds: 5
metrics: [map, head/map, medium/map, tail/map]
