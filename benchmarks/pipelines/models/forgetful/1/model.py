"""It adds up the shades of a sequence, in its implicit state."""

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        shade, old = (pb_utils.get_input_tensor_by_name(request, name).as_numpy() for name in ("SHADE", "OLD"))
        new = old + shade
        return pb_utils.InferenceResponse([pb_utils.Tensor("SUM", new[:, :1].copy()), pb_utils.Tensor("NEW", new)])
