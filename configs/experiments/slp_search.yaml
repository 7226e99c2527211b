# Which loss suits each recipe for a CPU. docs/results/loss_search.csv has the validation scores, from runs.csv.
title: SLP's options in the fast recipes
datasets:
  Reuters: {config: configs/text_fast.yaml, set: {data: {class_path: Reuters, batch_size: 384}}}
  SemEval: {config: configs/text_fast.yaml, set: {data: {class_path: SemEval, batch_size: 384}}}
  VOC sample: {config: configs/image_fast.yaml, set: {data: {class_path: PascalVOC, allow_partial: true}}}
  corel5k: {config: configs/table.yaml, set: {data: {class_path: TableBenchmark, name: corel5k, batch_size: 256}}}
  enron: {config: configs/table.yaml, set: {data: {class_path: TableBenchmark, name: enron, batch_size: 256}}}
metrics: [map, micro_f1, macro_f1]
methods:
  BCE: erm
  ASL: asl
  R-BCE-Focal: r_bce_focal
  BCE+SLP:
    config: erm
    set: {model.loss.perturbation.class_path: SLP}
    sweep: &options
      model.loss.perturbation.log_proportion: [false, true]
      model.loss.perturbation.relax: [1, 0]
  R-BCE-Focal+SLP: {config: r_bce_focal_slp_m, sweep: *options}
