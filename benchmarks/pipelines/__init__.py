"""Ensembles under a flood, and the cost of a request, against Triton."""
