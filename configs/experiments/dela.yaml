# The DELA paper's comparison: ten folds of ten sets. It needs GPUs, and your copies of the sets that
# docs/datasets.md lists as not downloadable. DELA has its published settings; no rival's are searched.
title: DELA and its rivals
datasets:
  - corel5k
  - rcv1_s1
  - corel16k_s1
  - delicious
  - iaprtc12
  - espgame
  - mirflickr
  - tmc2007
  - mediamill
  - bookmarks
methods:
  DELA: dela
  LIFT: lift
  LLSF: llsf
  C2AE: {config: c2ae, set: {trainer.max_epochs: 100}}
  MPVAE: {config: mpvae, set: {trainer.max_epochs: 200}}
  CLIF: clif
  PACA: paca
folds: 10
metrics: [ranking_ap, macro_auc, hamming_loss, one_error, coverage, ranking_loss]
