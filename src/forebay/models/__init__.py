"""Architectures, each written once over the operations protocol, and the checkpoints that fill them."""
