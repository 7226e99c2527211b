"""Scripts that measure the figures in docs/. Run one as `python -m benchmarks.NAME`."""
