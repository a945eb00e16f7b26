import io

import numpy as np
import triton_python_backend_utils as pb_utils
from PIL import Image


class TritonPythonModel:
    def execute(self, requests):
        [request] = requests
        image = Image.open(io.BytesIO(request.inputs()[0].as_numpy().item()))
        return [pb_utils.InferenceResponse([pb_utils.Tensor("PIXELS", np.asarray(image)[None])])]
