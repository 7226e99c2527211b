"""The run report: its figures as data, and the HTML page and W&B panels that show them."""
