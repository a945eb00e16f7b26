"""The module that a Python model imports as `triton_python_backend_utils`. Triton fixes its names and arguments."""

from forebay.pipelines.workers.child.backend_utils.worker import get_model_dir
from forebay.pipelines.workers.child.backend_utils.errors import class, TritonModelException, TritonError
from forebay.pipelines.workers.child.backend_utils.tensor import TRITONSERVER_MEMORY_CPU, TRITONSERVER_MEMORY_GPU, TRITON_STRING_TO_NUMPY, PreferredMemory, Tensor, class, triton_string_to_numpy, triton_to_numpy_type, numpy_to_triton_type, serialize_byte_tensor, deserialize_bytes_tensor
from forebay.pipelines.workers.child.backend_utils.response import TRITONSERVER_RESPONSE_COMPLETE_FINAL, InferenceResponse, InferenceResponseSender, get_output_tensor_by_name
from forebay.pipelines.workers.child.backend_utils.request import ResponseIterator, InferenceRequest, get_input_tensor_by_name
from forebay.pipelines.workers.child.backend_utils.model_config import ModelConfig, get_input_config_by_name, get_output_config_by_name, using_decoupled_model_transaction_policy
from forebay.pipelines.workers.child.backend_utils.logger import Logger

__all__ = ['get_model_dir', 'class', 'TritonModelException', 'TritonError', 'TRITONSERVER_MEMORY_CPU', 'TRITONSERVER_MEMORY_GPU', 'TRITON_STRING_TO_NUMPY', 'PreferredMemory', 'Tensor', 'class', 'triton_string_to_numpy', 'triton_to_numpy_type', 'numpy_to_triton_type', 'serialize_byte_tensor', 'deserialize_bytes_tensor', 'TRITONSERVER_RESPONSE_COMPLETE_FINAL', 'InferenceResponse', 'InferenceResponseSender', 'get_output_tensor_by_name', 'ResponseIterator', 'InferenceRequest', 'get_input_tensor_by_name', 'ModelConfig', 'get_input_config_by_name', 'get_output_config_by_name', 'using_decoupled_model_transaction_policy', 'Logger']
