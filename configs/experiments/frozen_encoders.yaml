# Every long-tail method on a CPU, as a linear head on frozen features. docs/results.md has the tables.
title: All methods with frozen encoders
datasets:
  Reuters: configs/cpu/reuters_frozen.yaml
  SemEval: configs/cpu/semeval_frozen.yaml
  VOC sample:
    config: configs/cpu/voc_frozen.yaml
    set: {data.allow_partial: true, trainer.max_epochs: 10}
# Equal terms: every method tries the same three rates, and takes the same number of steps.
grid: {model.optimizer.lr: [0.003, 0.01, 0.03]}
set: {data.epoch_like: Shuffled}
seeds: 5
metrics: [map, tail/map, micro_f1, macro_f1, tail/macro_f1, at_half/macro_f1, out_of_context_auc]
methods:
  BCE: erm
  Focal: focal
  R-BCE-Focal: r_bce_focal
  R-BCE-Focal+NTR: r_bce_focal_ntr
  R-BCE-Focal+LPL: r_bce_focal_lpl
  R-BCE-Focal+SLP(M): r_bce_focal_slp_m
  R-BCE-Focal+SLP(V): r_bce_focal_slp_v
  R-BCE-Focal+SLP(M), log: r_bce_focal_slp_log
  BCE+ContextShift: context_shift
  RW: {config: rw, seeds: 1}
  RS: {config: rs, seeds: 1}
  RS-Focal: {config: rs_focal, seeds: 1}
  CB-Focal: {config: cb_focal, seeds: 1}
  LDAM: {config: ldam, seeds: 1}
  ML-GCN: {config: ml_gcn, seeds: 1}
  CD ensemble: {config: copy_decoupling_ensemble, seeds: 1}
  ASL: {config: asl, seeds: 1}
  ZLPR: {config: zlpr, seeds: 1}
  Two-way: {config: two_way, seeds: 1}
  R-BCE: {config: r_bce, seeds: 1}
  R-BCE+NTR: {config: r_bce_ntr, seeds: 1}
  R-BCE+LC: {config: r_bce_lc, seeds: 1}
  R-BCE+LPL: {config: r_bce_lpl, seeds: 1}
  R-BCE+LPLE: {config: r_bce_lple, seeds: 1}
  R-BCE+SLP(M): {config: r_bce_slp_m, seeds: 1}
  R-BCE+SLP(V): {config: r_bce_slp_v, seeds: 1}
  R-BCE-Focal+LC: {config: r_bce_focal_lc, seeds: 1}
  R-BCE-Focal+LPLE: {config: r_bce_focal_lple, seeds: 1}
  SLP(V) without proportion: {config: slp_without_proportion, seeds: 1}
  SLP(V) without variance: {config: slp_without_variance, seeds: 1}
  SLP(V) without co-occurrence: {config: slp_without_cooccurrence, seeds: 1}
  SLP(V) only proportion: {config: slp_only_proportion, seeds: 1}
  SLP(V) only variance: {config: slp_only_variance, seeds: 1}
  SLP(V) only co-occurrence: {config: slp_only_cooccurrence, seeds: 1}
