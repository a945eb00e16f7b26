"""The types of KServe's answers, for the OpenAPI document. The tests check real answers against it."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from forebay.api.transport.routes import Json
from forebay.pipelines.config.limits import QueueLimits
from forebay.pipelines.stats import Duration
from forebay.pipelines.tensors import DTYPES

Generate = Annotated[
    Json, Meta(description="A key that names one of the model's inputs is that tensor. Any other is a parameter.")
]
Generated = Annotated[Json, Meta(description="`model_name`, `model_version`, and each output by its name.")]
ModelConfig = Annotated[Json, Meta(description="Triton's ModelConfig.")]


class KServeError(Struct):
    error: str


class ServerMetadata(Struct):
    name: str
    version: str
    extensions: list[str]


class TensorMetadata(Struct):
    name: str
    datatype: str
    shape: list[int]


class ModelMetadata(Struct):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class OutputTensor(TensorMetadata):
    data: Annotated[list[Any], Meta(description="An output in shared memory has none.")] = []


class Inferred(Struct):
    model_name: str
    model_version: str
    outputs: list[OutputTensor]
    id: str = ""
    parameters: Json = {}


class BatchStatistics(Struct):
    batch_size: int
    compute_input: Duration
    compute_infer: Duration
    compute_output: Duration


class ModelStatistics(Struct):
    name: str
    version: str
    last_inference: int
    inference_count: int
    execution_count: int
    inference_stats: dict[str, Duration]
    batch_stats: list[BatchStatistics]


class Statistics(Struct):
    model_stats: list[ModelStatistics]


class IndexEntry(Struct):
    name: str
    version: str = ""
    state: Literal["READY", "UNLOADING", "UNAVAILABLE"] = "UNAVAILABLE"
    reason: str = ""


class LimitsAndLoad(Struct):
    limits: QueueLimits
    load: dict[str, int]


class PoolUse(Struct):
    size: int
    used: int


class RegionStatus(Struct):
    name: str
    key: str
    offset: int
    byte_size: int


Settings = Annotated[Json, Meta(description="Triton's settings by name. A change to one is refused.")]


def refine_schemas(schemas: dict[str, Json]) -> None:
    schemas["Input"]["properties"] |= {
        "datatype": {"enum": list(DTYPES)},
        "data": {"type": "array", "description": "Flat or nested. Binary data may follow the JSON instead."},
    }
