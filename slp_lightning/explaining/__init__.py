"""Why a model gives a label: to one row, and in general."""
