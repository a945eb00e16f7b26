"""The GPU's tests, then the engine beside transformers, with no network."""
