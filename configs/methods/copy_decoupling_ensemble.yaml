# Our stand-in for CD-RS+AFL (Song et al. 2023), whose definition we did not have: the mean probability of two
# focal-loss models, one trained with copy-decoupling and one without.
model:
  loss:
    class_path: MultiLabelLoss
    base: {class_path: Focal, scale: "${preset.focal_scale}"}
ensemble:
  - data.sampler: {class_path: CopyDecoupling}
  - data.sampler: null
