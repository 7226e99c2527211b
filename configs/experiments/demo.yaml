# Three losses on the demo's digits. No download, and a few minutes on a CPU.
title: Long-tailed digits
datasets:
  Digits: configs/demo.yaml
methods:
  BCE: erm
  R-BCE-Focal: r_bce_focal
  R-BCE-Focal+SLP(V): r_bce_focal_slp_v
seeds: 3
