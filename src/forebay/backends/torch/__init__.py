"""The back end for NVIDIA GPUs. It also runs on CPU tensors, slowly, so that most of it can be tested without one."""
