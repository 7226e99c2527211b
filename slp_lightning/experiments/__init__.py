"""Many runs at once: `compare`, and the studies."""
