# The SLP paper's comparison on Reuters for a CPU: a two-layer BERT, fine-tuned. No method is tuned.
title: SLP on Reuters, with a fine-tuned two-layer BERT
datasets:
  Reuters: configs/cpu/reuters_tiny_bert.yaml
methods:
  BCE: erm
  R-BCE-Focal+NTR: r_bce_focal_ntr
  R-BCE-Focal+LPL: r_bce_focal_lpl
  R-BCE-Focal+SLP(M): r_bce_focal_slp_m
  R-BCE-Focal+SLP(V): r_bce_focal_slp_v
seeds: 3
metrics: [macro_f1, micro_f1, map, tail/macro_f1, at_half/macro_f1, at_half/micro_f1, out_of_context_auc]
