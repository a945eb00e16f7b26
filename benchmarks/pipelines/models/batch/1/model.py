"""It stands for a model on an accelerator: it takes 600 ms for a batch of any size, and no processor."""

import time

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        time.sleep(0.6)
        shades = (request.inputs()[0].as_numpy()[:, 0, 0, :1].copy() for request in requests)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("SHADE", shade)]) for shade in shades]
