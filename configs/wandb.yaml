# Add this to any run to log it to Weights & Biases as well. With no API key, the run is logged offline.
# Rows of your data go there only with --report.upload_rows true, and the model with --report.upload_model true.
trainer:
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    project: slp_lightning
