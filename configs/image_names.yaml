# Your own images, whose labels are named in words: a frozen SigLIP compares each image and its cells with the names,
# and each label attends to those cells. Add --data.train FILE. It downloads 0.8 GB, and features take 150 kB an image.
extends: [image_fast.yaml]
model:
  encoder: {class_path: ImageTextEncoder, name: google/siglip-base-patch16-224}
  name_evidence: {class_path: NameEvidence}
thresholds: {class_path: BalancedF1}
