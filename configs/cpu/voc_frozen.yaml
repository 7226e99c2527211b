# Pascal VOC on a CPU: a linear head on the features of a frozen ResNet-50.
extends: [../benchmarks/voc.yaml]
model:
  encoder: {class_path: TimmEncoder, name: resnet50.a1_in1k, frozen: true}
  head: {class_path: LinearHead, prior_bias: true}
  optimizer: {class_path: torch.optim.AdamW, lr: 3.0e-3}
  decay_biases: false
  schedule: {shape: cosine, milestones: [], warmup_steps: 0}
trainer: {max_epochs: 20, gradient_clip_val: null}
