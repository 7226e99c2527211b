"""What happens around a step or an epoch."""
