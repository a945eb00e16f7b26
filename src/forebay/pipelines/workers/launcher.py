"""The loading of a model that has workers. The first worker completes the config, and then each is initialized."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from math import prod
from typing import Any

import numpy as np
from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelInstanceGroup

from forebay.memory.limits import MIB
from forebay.pipelines import config as configs
from forebay.pipelines import tensors
from forebay.pipelines.model import ModelSource, RepositoryContext
from forebay.pipelines.request import InferRequest
from forebay.pipelines.scheduling.resources import ResourceLease
from forebay.pipelines.signature import Signature
from forebay.pipelines.workers import wire
from forebay.pipelines.workers.environment import Environment, locate
from forebay.pipelines.workers.instance import Instance, Responses
from forebay.pipelines.workers.model import InstanceHandle, WorkerModel
from forebay.pipelines.workers.sequences.model import SequenceModel
from forebay.runtime.errors import InvalidRequest

MIN_WORKER_BYTES = 32 * MIB


class Launcher:
    """Starts the workers of one model, when it loads and again whenever one crashes."""

    _model: WorkerModel

    def __init__(self, source: ModelSource, context: RepositoryContext, threaded_instances: int) -> None:
        """The cores are divided among `threaded_instances`, the whole repository's ONNX and PyTorch instances."""
        config = source.config
        self._source = source
        self._context = context
        if not source.model_file.exists():
            raise InvalidRequest(f"Version {source.version} has no {config.default_model_filename}. Add it.")
        self._threads = max(1, context.cores // max(1, threaded_instances))
        self._environment = Environment()

    async def load(self, complete_config: bool) -> WorkerModel:
        source = self._source
        device = self._context.device
        self._check_memory()
        await self._prepare_environment()
        first_group = source.config.instance_group[0]
        async with self._open_instance(first_group, _gpus(first_group)[0], complete_config) as (first, config_json):
            config = configs.from_json(config_json)
            configs.prepare(config, source.config.name, source.version_folder, device, completed=True)
            kind = SequenceModel if config.HasField("sequence_batching") else WorkerModel
            model = kind(replace(source, config=config), self._context)
            self._model = model
            try:
                for group, resource_client in zip(config.instance_group, model.group_clients, strict=True):
                    for index, gpu in enumerate(_gpus(group)):
                        start = partial(self._start_instance, group, index, gpu)
                        instance = await start() if model.handles else await self._initialize(first, group, index, gpu)
                        model.handles.append(InstanceHandle(resource_client, start, instance))
            except BaseException:
                await model.close()
                raise
        return model

    async def try_file(self, complete_config: bool) -> None:
        """Have a worker on the CPU open the model's file, and compare an ONNX model's tensors with the config's."""
        await self._prepare_environment()
        group = ModelInstanceGroup(kind=ModelInstanceGroup.KIND_CPU)
        async with self._open_instance(group, 0, complete_config) as (instance, config_json):
            if self._source.config.backend == "onnxruntime":
                await instance.initialize({"model_config": config_json}, Signature(ModelConfig(), self._source.folder))
        await instance.kill()

    async def _prepare_environment(self) -> None:
        if location := locate(self._source.config, self._source.folder):
            await self._environment.use(location)
        elif self._source.config.backend == "pytorch" and not find_spec("torch"):
            raise InvalidRequest(
                "The pytorch backend needs torch. Install Forebay with its cuda extra: pip install '.[cuda]'."
            )
        if self._context.device == "cpu":  # A model that looks for a GPU by itself must not find one.
            self._environment.variables["CUDA_VISIBLE_DEVICES"] = ""

    def _check_memory(self) -> None:
        """Refuse a model that is sure not to fit, before any worker starts."""
        config = self._source.config
        weights = self._source.model_file.stat().st_size if config.backend != "python" else 0
        on_cpu = sum(group.count for group in config.instance_group if group.kind == group.KIND_CPU)
        needed = MIN_WORKER_BYTES * configs.instance_count(config) + weights * on_cpu
        if needed > self._context.memory.for_models:
            raise self._context.memory.model_refusal(needed)

    @asynccontextmanager
    async def _open_instance(self, group: Any, gpu: int, complete_config: bool) -> AsyncIterator[tuple[Instance, str]]:
        """Start a worker, and give it with the config as JSON. The worker is killed if the block raises."""
        config = self._source.config
        device = f"cuda:{gpu}" if group.kind == group.KIND_GPU else "cpu"
        model_chooses = group.kind == group.KIND_MODEL and self._context.device != "cpu"
        message = wire.Open(
            runtime=config.backend,
            file=str(self._source.model_file),
            config=json.dumps(configs.as_dict(config)),
            complete_config=complete_config,
            default_max_batch_size=self._context.default_max_batch_size,
            threads=self._threads,
            device=None if model_chooses else device,
        )
        instance = Instance(
            self._context, self._environment, lambda crashed, cause: self._model.restart(crashed, cause)
        )
        try:
            with self._context.loads[config.name].waiting_for(instance):
                yield instance, await instance.open(message)
        except BaseException:
            await instance.kill()
            raise

    async def _start_instance(self, group: Any, index: int, gpu: int) -> Instance:
        async with self._open_instance(group, gpu, complete_config=False) as (instance, _):
            return await self._initialize(instance, group, index, gpu)

    async def _initialize(self, instance: Instance, group: Any, index: int, gpu: int) -> Instance:
        model = self._model
        arguments = {
            "model_config": json.dumps(configs.as_dict(model.config)),
            "model_name": model.name,
            "model_version": str(model.version),
            "model_repository": str(self._source.folder),
            "model_instance_name": f"{group.name}_{index}",
            "model_instance_kind": group.Kind.Name(group.kind).removeprefix("KIND_"),
            "model_instance_device_id": str(gpu),
        }
        await instance.initialize(arguments, model.worker_signature)
        for sample in model.config.model_warmup:
            for _ in range(sample.count or 1):
                await self._warm_up(instance, sample)
        instance.process.measure()
        instance.serving = True
        return instance

    async def _warm_up(self, instance: Instance, sample: Any) -> None:
        executed = asyncio.Event()

        def on_executed(responses: Responses, _: object) -> None:
            for request, response in responses:
                request.respond(response)
            executed.set()

        signature = self._model.worker_signature
        batch = [InferRequest(self._sample_inputs(sample), signature.outputs) for _ in range(max(1, sample.batch_size))]
        for request in batch:
            signature.check_request(request.inputs, ())
            request.output_account = self._model.tensor_account
        instance.execute(batch, ResourceLease(self._context.resources), on_executed)
        for request in batch:
            final = False
            while not final:
                response = await request.next_response()
                if response.error:
                    raise InvalidRequest(f"The warm-up sample {sample.name!r} failed: {response.error.message}")
                final = response.final
        await executed.wait()

    def _sample_inputs(self, sample: Any) -> tensors.Tensors:
        """Make the inputs of one request in a warm-up sample."""
        signature = self._model.worker_signature
        inputs = {}
        for name, given in sample.inputs.items():
            shape = (1,) * signature.batch_axes + tuple(given.dims)
            datatype = signature.inputs[name].datatype if name in signature.inputs else ""
            signature.check_input(name, datatype, shape)
            if prod(shape) * max(1, sample.batch_size) > self._context.memory.tensors.limit // 8:
                raise InvalidRequest(
                    f"The warm-up input {name!r} is too large for the budget. Shrink its dims or batch_size."
                )
            if given.input_data_file:
                inputs[name] = tensors.InferTensor(datatype, shape, self._read_sample(given.input_data_file))
            elif datatype == "BYTES":
                inputs[name] = tensors.from_strings([b""] * prod(shape), shape)
            else:
                values = np.random.default_rng(0).uniform(0, 2 if given.random_data else 0, shape)
                inputs[name] = tensors.from_array(values.astype(tensors.DTYPES[datatype]))
        return inputs

    def _read_sample(self, name: str) -> tensors.Blob:
        path = configs.path_inside(self._source.folder / "warmup", name, "input_data_file")
        try:
            return tensors.Blob(path.read_bytes())
        except OSError as error:
            raise InvalidRequest(f"Cannot read the warm-up file {path.name}: {error.strerror}.") from None


def _gpus(group: Any) -> list[int]:
    """Return the GPU of each of a group's instances. As in Triton, an instance that has none is told 0."""
    return list(group.gpus or [0]) * int(group.count)
