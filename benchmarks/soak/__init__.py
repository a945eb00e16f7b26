"""Every door at once, for a long time: `python -m benchmarks.soak`."""
