"""A repository of models in Triton's layout: Python, ONNX and language models, and ensembles of them."""
