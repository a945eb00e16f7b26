"""The CPU back end: a model is recorded once as a program of kernels, and each step replays it in one native call."""
