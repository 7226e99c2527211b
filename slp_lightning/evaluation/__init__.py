"""Functions of score and target matrices. Importing this package imports nothing."""
