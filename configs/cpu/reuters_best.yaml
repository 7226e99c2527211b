# The best that we have measured on Reuters without a GPU.
extends: [../text_hybrid.yaml]
data: {class_path: Reuters, batch_size: 256}
