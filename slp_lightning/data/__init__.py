"""From files to batches. Importing this package imports nothing, so that readers stay free of torch."""
