# Add this to any run to log it to Weights & Biases as well. With no API key, the run is logged offline.
trainer:
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    project: slp_lightning
