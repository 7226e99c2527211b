# What ContextShift does to the errors beside a label's companion, on five sets that take seconds on a CPU.
title: ContextShift
datasets:
  SemEval: configs/cpu/semeval_frozen.yaml
  emotions: {config: configs/table.yaml, set: {data: {class_path: TableBenchmark, name: emotions, batch_size: 256}}}
  yeast: {config: configs/table.yaml, set: {data: {class_path: TableBenchmark, name: yeast, batch_size: 256}}}
  enron: {config: configs/table.yaml, set: {data: {class_path: TableBenchmark, name: enron, batch_size: 256}}}
  corel5k: {config: configs/table.yaml, set: {data: {class_path: TableBenchmark, name: corel5k, batch_size: 256}}}
methods:
  BCE: erm
  BCE+ContextShift: context_shift
seeds: 3
metrics: [out_of_context_auc, companion_error, map, macro_f1]
