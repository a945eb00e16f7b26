"""The memory budget under hostile loads: `python -m benchmarks.memory`."""
