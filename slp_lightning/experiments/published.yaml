# The test figures of the SLP paper, in percent: the mean, and the standard deviation over five seeds where it is
# printed. They are its authors' results, not ours. Keys are the files in configs/benchmarks and configs/methods.
# Ren-CECps is left out, as the paper's split of it is not public.
semeval:
  erm:
    micro_f1: 70.06 ± 0.20
    macro_f1: 54.24 ± 0.23
    head/micro_f1: 80.22 ± 0.21
    head/macro_f1: 79.86 ± 0.16
    medium/micro_f1: 66.12 ± 0.17
    medium/macro_f1: 60.36 ± 0.13
    tail/micro_f1: 38.85 ± 0.21
    tail/macro_f1: 28.89 ± 0.24
  focal:
    micro_f1: 70.33 ± 0.14
    macro_f1: 54.80 ± 0.20
    head/micro_f1: 80.35 ± 0.15
    head/macro_f1: 80.01 ± 0.16
    medium/micro_f1: 66.32 ± 0.14
    medium/macro_f1: 60.35 ± 0.17
    tail/micro_f1: 40.16 ± 0.17
    tail/macro_f1: 30.33 ± 0.11
  r_bce:
    micro_f1: 70.12 ± 0.13
    macro_f1: 54.45 ± 0.10
    head/micro_f1: 80.20 ± 0.11
    head/macro_f1: 79.86 ± 0.14
    medium/micro_f1: 66.08 ± 0.12
    medium/macro_f1: 60.11 ± 0.16
    tail/micro_f1: 39.70 ± 0.10
    tail/macro_f1: 29.73 ± 0.15
  r_bce_focal:
    micro_f1: 71.14 ± 0.09
    macro_f1: 56.36 ± 0.11
    head/micro_f1: 80.81 ± 0.17
    head/macro_f1: 80.46 ± 0.12
    medium/micro_f1: 67.29 ± 0.19
    medium/macro_f1: 61.69 ± 0.21
    tail/micro_f1: 42.34 ± 0.20
    tail/macro_f1: 32.97 ± 0.17
  r_bce_ntr:
    micro_f1: 71.21 ± 0.11
    macro_f1: 56.56 ± 0.14
    head/micro_f1: 80.86 ± 0.08
    head/macro_f1: 80.50 ± 0.12
    medium/micro_f1: 67.34 ± 0.06
    medium/macro_f1: 61.73 ± 0.10
    tail/micro_f1: 42.63 ± 0.13
    tail/macro_f1: 33.44 ± 0.11
  r_bce_focal_ntr:
    micro_f1: 71.43 ± 0.11
    macro_f1: 56.79 ± 0.10
    head/micro_f1: 81.01 ± 0.07
    head/macro_f1: 80.56 ± 0.15
    medium/micro_f1: 67.62 ± 0.14
    medium/macro_f1: 61.97 ± 0.14
    tail/micro_f1: 43.00 ± 0.12
    tail/macro_f1: 33.73 ± 0.17
  r_bce_lc:
    micro_f1: 71.24 ± 0.13
    macro_f1: 56.30 ± 0.14
    head/micro_f1: 81.00 ± 0.04
    head/macro_f1: 80.65 ± 0.05
    medium/micro_f1: 67.58 ± 0.05
    medium/macro_f1: 62.34 ± 0.12
    tail/micro_f1: 41.30 ± 0.09
    tail/macro_f1: 31.98 ± 0.10
    micro_recall: 65.22 ± 0.12
    micro_precision: 78.49 ± 0.20
    jaccard: 59.44 ± 0.12
  r_bce_focal_lc:
    micro_f1: 71.49 ± 0.14
    macro_f1: 56.92 ± 0.12
    head/micro_f1: 81.04 ± 0.10
    head/macro_f1: 80.69 ± 0.09
    medium/micro_f1: 67.73 ± 0.11
    medium/macro_f1: 62.21 ± 0.13
    tail/micro_f1: 43.09 ± 0.07
    tail/macro_f1: 33.80 ± 0.05
    micro_recall: 65.50 ± 0.13
    micro_precision: 78.69 ± 0.23
    jaccard: 59.72 ± 0.09
  r_bce_lpl:
    micro_f1: 71.69 ± 0.15
    macro_f1: 57.19 ± 0.14
    head/micro_f1: 81.32 ± 0.09
    head/macro_f1: 80.96 ± 0.11
    medium/micro_f1: 67.67 ± 0.06
    medium/macro_f1: 62.19 ± 0.12
    tail/micro_f1: 43.84 ± 0.05
    tail/macro_f1: 34.35 ± 0.06
    micro_recall: 65.70 ± 0.06
    micro_precision: 78.88 ± 0.17
    jaccard: 60.02 ± 0.13
  r_bce_focal_lpl:
    micro_f1: 71.92 ± 0.03
    macro_f1: 57.77 ± 0.11
    head/micro_f1: 81.47 ± 0.08
    head/macro_f1: 81.12 ± 0.09
    medium/micro_f1: 67.95 ± 0.10
    medium/macro_f1: 62.50 ± 0.06
    tail/micro_f1: 44.37 ± 0.13
    tail/macro_f1: 35.53 ± 0.12
    micro_recall: 65.93 ± 0.07
    micro_precision: 79.11 ± 0.16
    jaccard: 60.30 ± 0.06
  r_bce_lple:
    micro_f1: 71.90 ± 0.10
    macro_f1: 57.60 ± 0.13
    head/micro_f1: 81.28 ± 0.16
    head/macro_f1: 80.93 ± 0.10
    medium/micro_f1: 68.25 ± 0.08
    medium/macro_f1: 62.83 ± 0.12
    tail/micro_f1: 44.01 ± 0.04
    tail/macro_f1: 34.88 ± 0.11
    micro_recall: 65.97 ± 0.14
    micro_precision: 79.00 ± 0.26
    jaccard: 60.22 ± 0.18
  r_bce_focal_lple:
    micro_f1: 72.42 ± 0.12
    macro_f1: 58.41 ± 0.05
    head/micro_f1: 81.58 ± 0.11
    head/macro_f1: 81.22 ± 0.13
    medium/micro_f1: 68.96 ± 0.10
    medium/macro_f1: 63.60 ± 0.07
    tail/micro_f1: 45.10 ± 0.13
    tail/macro_f1: 36.12 ± 0.07
    micro_recall: 66.49 ± 0.04
    micro_precision: 79.51 ± 0.04
    jaccard: 60.94 ± 0.14
  r_bce_slp_m:
    micro_f1: 72.56 ± 0.05
    macro_f1: 58.73 ± 0.11
    head/micro_f1: 81.96 ± 0.02
    head/macro_f1: 81.61 ± 0.05
    medium/micro_f1: 69.04 ± 0.05
    medium/macro_f1: 64.24 ± 0.09
    tail/micro_f1: 45.59 ± 0.04
    tail/macro_f1: 36.55 ± 0.07
    micro_recall: 66.67 ± 0.05
    micro_precision: 79.59 ± 0.13
    jaccard: 61.13 ± 0.09
  r_bce_slp_v:
    micro_f1: 72.79 ± 0.10
    macro_f1: 59.31 ± 0.09
    head/micro_f1: 82.10 ± 0.12
    head/macro_f1: 81.76 ± 0.11
    medium/micro_f1: 68.96 ± 0.06
    medium/macro_f1: 64.06 ± 0.12
    tail/micro_f1: 45.32 ± 0.06
    tail/macro_f1: 37.70 ± 0.13
    micro_recall: 66.88 ± 0.06
    micro_precision: 79.85 ± 0.16
    jaccard: 61.43 ± 0.03
  r_bce_focal_slp_m:
    micro_f1: 73.23 ± 0.11
    macro_f1: 60.50 ± 0.09
    head/micro_f1: 82.28 ± 0.10
    head/macro_f1: 81.94 ± 0.11
    medium/micro_f1: 69.41 ± 0.05
    medium/macro_f1: 64.75 ± 0.06
    tail/micro_f1: 47.79 ± 0.09
    tail/macro_f1: 40.16 ± 0.06
    micro_recall: 67.35 ± 0.03
    micro_precision: 80.23 ± 0.16
    jaccard: 61.90 ± 0.09
  r_bce_focal_slp_v:
    micro_f1: 73.49 ± 0.04
    macro_f1: 60.91 ± 0.05
    head/micro_f1: 82.15 ± 0.03
    head/macro_f1: 81.79 ± 0.09
    medium/micro_f1: 70.23 ± 0.11
    medium/macro_f1: 65.34 ± 0.10
    tail/micro_f1: 48.04 ± 0.08
    tail/macro_f1: 40.82 ± 0.12
    micro_recall: 67.66 ± 0.04
    micro_precision: 80.41 ± 0.15
    jaccard: 62.18 ± 0.04
reuters:
  erm:
    micro_f1: 89.14
    macro_f1: 47.32
    head/micro_f1: 91.75
    head/macro_f1: 82.81
    medium/micro_f1: 66.28
    medium/macro_f1: 57.26
    tail/micro_f1: 0.00
    tail/macro_f1: 0.00
  focal:
    micro_f1: 89.97
    macro_f1: 56.83
    head/micro_f1: 91.83
    head/macro_f1: 82.64
    medium/micro_f1: 76.16
    medium/macro_f1: 70.63
    tail/micro_f1: 27.40
    tail/macro_f1: 15.37
  cb_focal:
    micro_f1: 89.23
    macro_f1: 52.96
    head/micro_f1: 91.56
    head/macro_f1: 80.44
    medium/micro_f1: 71.64
    medium/macro_f1: 66.61
    tail/micro_f1: 23.08
    tail/macro_f1: 9.93
  r_bce:
    micro_f1: 89.14
    macro_f1: 53.61
    head/micro_f1: 91.59
    head/macro_f1: 80.27
    medium/micro_f1: 72.38
    medium/macro_f1: 66.67
    tail/micro_f1: 24.51
    tail/macro_f1: 12.08
  r_bce_focal:
    micro_f1: 89.47
    macro_f1: 54.35
    head/micro_f1: 91.59
    head/macro_f1: 80.39
    medium/micro_f1: 72.86
    medium/macro_f1: 66.69
    tail/micro_f1: 25.00
    tail/macro_f1: 14.22
  r_bce_ntr:
    micro_f1: 89.45
    macro_f1: 57.98
    head/micro_f1: 91.21
    head/macro_f1: 82.05
    medium/micro_f1: 77.33
    medium/macro_f1: 71.11
    tail/micro_f1: 31.17
    tail/macro_f1: 19.05
  r_bce_focal_ntr:
    micro_f1: 90.62
    macro_f1: 64.47
    head/micro_f1: 92.14
    head/macro_f1: 83.48
    medium/micro_f1: 80.25
    medium/macro_f1: 77.01
    tail/micro_f1: 48.89
    tail/macro_f1: 31.39
  r_bce_lc:
    micro_f1: 90.36 ± 0.14
    macro_f1: 64.03 ± 0.16
    head/micro_f1: 91.97 ± 0.16
    head/macro_f1: 83.17 ± 0.17
    medium/micro_f1: 79.28 ± 0.12
    medium/macro_f1: 75.39 ± 0.18
    tail/micro_f1: 44.94 ± 0.15
    tail/macro_f1: 32.09 ± 0.13
    micro_recall: 86.08 ± 0.09
    micro_precision: 95.07 ± 0.21
    jaccard: 91.16
  r_bce_focal_lc:
    micro_f1: 90.70 ± 0.12
    macro_f1: 68.61 ± 0.20
    head/micro_f1: 92.18 ± 0.16
    head/macro_f1: 83.41 ± 0.15
    medium/micro_f1: 80.00 ± 0.14
    medium/macro_f1: 76.83 ± 0.12
    tail/micro_f1: 53.76 ± 0.08
    tail/macro_f1: 44.51 ± 0.11
    micro_recall: 86.62 ± 0.16
    micro_precision: 95.19 ± 0.19
    jaccard: 91.57
  r_bce_lpl:
    micro_f1: 90.65 ± 0.07
    macro_f1: 65.91 ± 0.12
    head/micro_f1: 92.53 ± 0.15
    head/macro_f1: 83.50 ± 0.14
    medium/micro_f1: 79.82 ± 0.07
    medium/macro_f1: 76.21 ± 0.13
    tail/micro_f1: 48.38 ± 0.10
    tail/macro_f1: 34.05 ± 0.16
    micro_recall: 86.51 ± 0.23
    micro_precision: 95.21 ± 0.31
    jaccard: 91.53
  r_bce_focal_lpl:
    micro_f1: 90.85 ± 0.05
    macro_f1: 69.12 ± 0.14
    head/micro_f1: 92.28 ± 0.12
    head/macro_f1: 83.65 ± 0.11
    medium/micro_f1: 80.50 ± 0.09
    medium/macro_f1: 77.14 ± 0.10
    tail/micro_f1: 55.27 ± 0.13
    tail/macro_f1: 45.51 ± 0.16
    micro_recall: 86.75 ± 0.08
    micro_precision: 95.36 ± 0.18
    jaccard: 91.76
  r_bce_lple:
    micro_f1: 91.02 ± 0.11
    macro_f1: 66.06 ± 0.12
    head/micro_f1: 92.61 ± 0.09
    head/macro_f1: 83.57 ± 0.13
    medium/micro_f1: 79.88 ± 0.06
    medium/macro_f1: 76.58 ± 0.04
    tail/micro_f1: 49.02 ± 0.12
    tail/macro_f1: 36.69 ± 0.17
    micro_recall: 86.89 ± 0.13
    micro_precision: 95.56 ± 0.31
    jaccard: 91.94
  r_bce_focal_lple:
    micro_f1: 91.10 ± 0.13
    macro_f1: 69.58 ± 0.07
    head/micro_f1: 92.55 ± 0.11
    head/macro_f1: 83.86 ± 0.15
    medium/micro_f1: 80.58 ± 0.06
    medium/macro_f1: 77.91 ± 0.07
    tail/micro_f1: 55.36 ± 0.13
    tail/macro_f1: 45.88 ± 0.14
    micro_recall: 87.10 ± 0.05
    micro_precision: 95.49 ± 0.08
    jaccard: 91.95
  r_bce_slp_m:
    micro_f1: 91.18 ± 0.06
    macro_f1: 66.13 ± 0.10
    head/micro_f1: 92.80 ± 0.04
    head/macro_f1: 84.39 ± 0.06
    medium/micro_f1: 79.88 ± 0.11
    medium/macro_f1: 76.10 ± 0.08
    tail/micro_f1: 48.33 ± 0.08
    tail/macro_f1: 36.56 ± 0.10
    micro_recall: 87.13 ± 0.07
    micro_precision: 95.63 ± 0.07
    jaccard: 92.09
  r_bce_slp_v:
    micro_f1: 91.48 ± 0.03
    macro_f1: 67.31 ± 0.06
    head/micro_f1: 93.00 ± 0.12
    head/macro_f1: 85.45 ± 0.11
    medium/micro_f1: 81.05 ± 0.06
    medium/macro_f1: 77.25 ± 0.08
    tail/micro_f1: 50.11 ± 0.04
    tail/macro_f1: 37.92 ± 0.12
    micro_recall: 87.58 ± 0.07
    micro_precision: 95.74 ± 0.18
    jaccard: 92.34
  r_bce_focal_slp_m:
    micro_f1: 91.22 ± 0.10
    macro_f1: 69.90 ± 0.11
    head/micro_f1: 92.69 ± 0.12
    head/macro_f1: 84.36 ± 0.14
    medium/micro_f1: 80.44 ± 0.05
    medium/macro_f1: 76.82 ± 0.06
    tail/micro_f1: 54.83 ± 0.11
    tail/macro_f1: 47.51 ± 0.06
    micro_recall: 87.21 ± 0.11
    micro_precision: 95.64 ± 0.17
    jaccard: 92.12
  r_bce_focal_slp_v:
    micro_f1: 91.63 ± 0.06
    macro_f1: 71.47 ± 0.04
    head/micro_f1: 93.05 ± 0.08
    head/macro_f1: 85.52 ± 0.14
    medium/micro_f1: 81.38 ± 0.08
    medium/macro_f1: 79.43 ± 0.07
    tail/micro_f1: 56.27 ± 0.05
    tail/macro_f1: 48.44 ± 0.13
    micro_recall: 87.69 ± 0.06
    micro_precision: 95.94 ± 0.12
    jaccard: 92.53
voc_mlt:
  erm:
    map: 70.86
    head/map: 68.91
    medium/map: 80.20
    tail/map: 65.31
  rw:
    map: 74.70
    head/map: 67.58
    medium/map: 82.81
    tail/map: 73.96
  focal:
    map: 73.88
    head/map: 69.41
    medium/map: 81.43
    tail/map: 71.56
  rs:
    map: 75.38
    head/map: 70.95
    medium/map: 82.94
    tail/map: 73.05
  rs_focal:
    map: 76.45
    head/map: 72.05
    medium/map: 83.42
    tail/map: 74.52
  ml_gcn:
    map: 68.92
    head/map: 70.14
    medium/map: 76.41
    tail/map: 62.39
  ldam:
    map: 70.73
    head/map: 68.73
    medium/map: 80.38
    tail/map: 69.09
  cb_focal:
    map: 75.24
    head/map: 70.30
    medium/map: 83.53
    tail/map: 72.74
  r_bce:
    map: 76.34
    head/map: 71.40
    medium/map: 82.76
    tail/map: 75.22
  r_bce_focal:
    map: 77.39
    head/map: 72.44
    medium/map: 83.16
    tail/map: 76.77
  r_bce_ntr:
    map: 78.65
    head/map: 73.16
    medium/map: 84.11
    tail/map: 78.66
  r_bce_focal_ntr:
    map: 78.94
    head/map: 73.22
    medium/map: 84.18
    tail/map: 79.30
  r_bce_lc:
    map: 78.08
    head/map: 73.10
    medium/map: 83.49
    tail/map: 77.75
  r_bce_focal_lc:
    map: 78.66
    head/map: 72.74
    medium/map: 83.45
    tail/map: 79.52
  r_bce_lpl:
    map: 79.07
    head/map: 73.68
    medium/map: 82.86
    tail/map: 80.28
  r_bce_focal_lpl:
    map: 79.34
    head/map: 73.01
    medium/map: 83.08
    tail/map: 81.27
  r_bce_lple:
    map: 79.02
    head/map: 72.39
    medium/map: 82.14
    tail/map: 81.64
  r_bce_focal_lple:
    map: 79.57
    head/map: 73.47
    medium/map: 83.95
    tail/map: 80.87
  copy_decoupling_ensemble:
    map: 78.96
    head/map: 73.35
    medium/map: 85.03
    tail/map: 78.63
  r_bce_slp_m:
    map: 79.79 ± 0.06
    head/map: 73.68 ± 0.04
    medium/map: 83.94 ± 0.07
    tail/map: 81.27 ± 0.06
  r_bce_slp_v:
    map: 79.78 ± 0.05
    head/map: 73.56 ± 0.04
    medium/map: 83.45 ± 0.05
    tail/map: 81.69 ± 0.08
  r_bce_focal_slp_m:
    map: 80.23 ± 0.05
    head/map: 73.71 ± 0.03
    medium/map: 84.52 ± 0.07
    tail/map: 81.90 ± 0.05
  r_bce_focal_slp_v:
    map: 80.90 ± 0.05
    head/map: 74.21 ± 0.04
    medium/map: 85.04 ± 0.07
    tail/map: 82.81 ± 0.08
coco_mlt:
  erm:
    map: 41.27
    head/map: 48.48
    medium/map: 49.06
    tail/map: 24.25
  rw:
    map: 42.27
    head/map: 48.62
    medium/map: 45.80
    tail/map: 32.02
  focal:
    map: 49.46
    head/map: 49.80
    medium/map: 54.77
    tail/map: 42.14
  rs:
    map: 46.97
    head/map: 47.58
    medium/map: 50.55
    tail/map: 41.70
  rs_focal:
    map: 51.14
    head/map: 48.90
    medium/map: 54.79
    tail/map: 48.30
  ml_gcn:
    map: 44.24
    head/map: 44.04
    medium/map: 48.36
    tail/map: 38.96
  ldam:
    map: 40.53
    head/map: 48.77
    medium/map: 48.38
    tail/map: 22.92
  cb_focal:
    map: 49.06
    head/map: 47.91
    medium/map: 53.01
    tail/map: 44.85
  r_bce:
    map: 49.43
    head/map: 48.77
    medium/map: 53.00
    tail/map: 45.33
  r_bce_focal:
    map: 52.75
    head/map: 50.20
    medium/map: 56.52
    tail/map: 50.02
  r_bce_ntr:
    map: 52.53
    head/map: 50.25
    medium/map: 56.33
    tail/map: 49.54
  r_bce_focal_ntr:
    map: 53.55
    head/map: 51.13
    medium/map: 57.05
    tail/map: 51.06
  r_bce_lc:
    map: 53.68
    head/map: 50.58
    medium/map: 57.10
    tail/map: 51.90
  r_bce_focal_lc:
    map: 53.94
    head/map: 50.99
    medium/map: 57.47
    tail/map: 51.88
  r_bce_lpl:
    map: 54.27
    head/map: 51.15
    medium/map: 57.83
    tail/map: 52.34
  r_bce_focal_lpl:
    map: 54.61
    head/map: 51.45
    medium/map: 58.37
    tail/map: 52.42
  r_bce_lple:
    map: 54.35
    head/map: 51.48
    medium/map: 57.72
    tail/map: 52.42
  r_bce_focal_lple:
    map: 54.76
    head/map: 50.78
    medium/map: 58.12
    tail/map: 53.81
  copy_decoupling_ensemble:
    map: 55.35
    head/map: 52.45
    medium/map: 59.48
    tail/map: 52.46
  r_bce_slp_m:
    map: 55.04 ± 0.05
    head/map: 51.50 ± 0.04
    medium/map: 58.21 ± 0.09
    tail/map: 53.96 ± 0.09
  r_bce_slp_v:
    map: 55.04 ± 0.04
    head/map: 51.54 ± 0.02
    medium/map: 58.11 ± 0.07
    tail/map: 54.06 ± 0.13
  r_bce_focal_slp_m:
    map: 55.38 ± 0.06
    head/map: 51.67 ± 0.05
    medium/map: 58.57 ± 0.07
    tail/map: 54.44 ± 0.11
  r_bce_focal_slp_v:
    map: 55.85 ± 0.06
    head/map: 51.55 ± 0.05
    medium/map: 59.20 ± 0.08
    tail/map: 55.21 ± 0.09
