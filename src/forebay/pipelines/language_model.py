"""A language model in the repository, with the tensors and the model.json of Triton's vLLM backend.

The `ModelRegistry` loads the model and its `ModelService` generates. This module only translates to and from tensors.
"""

from typing import Any, TypedDict, get_type_hints

import msgspec
import numpy as np

from forebay.config.options import Options, flag
from forebay.memory.accounts import Charge
from forebay.memory.machine import read_budget
from forebay.pipelines.config.language_model import EXTRA_OUTPUTS, SWITCHES
from forebay.pipelines.model import ModelSource, RepositoryContext, Throughput
from forebay.pipelines.model_json import OPTION_KEYS, ModelJson, read_model_json
from forebay.pipelines.request import InferRequest, InferResponse
from forebay.pipelines.task_model import TaskModel
from forebay.pipelines.tensors import Tensors, from_array, from_strings
from forebay.runtime.errors import Code, ForebayError, InvalidRequest, StartupError, quoted, respell_options
from forebay.serving.output import SequenceOutput, TokenEvent
from forebay.serving.registry import ModelRegistry
from forebay.serving.request import ModelRequest, Quirks
from forebay.serving.sampling import Sampling
from forebay.serving.service import ModelService
from forebay.serving.startup import Startup

DEFAULT_CONTEXTS = 4
"""Unless model.json says otherwise, a model takes memory for this many full-length requests."""
QUIRKS = Quirks(input_field="text_input", default_max_tokens=16)

_NOT_OFFERED = {
    *("typical_p", "stop_words_ids", "bad_words_ids", "logprobs", "prompt_logprobs", "priority", "cache_salt", "lora"),
    *("json_schema", "regex", "choice", "grammar", "structural_tag", "lora_scale"),
}
SAMPLING_TYPES = {name: kind for name, kind in get_type_hints(Sampling).items() if name not in _NOT_OFFERED}
"""A request may set every other field of `Sampling`, which checks the limits."""
_SamplingJson: Any = TypedDict("_SamplingJson", SAMPLING_TYPES, total=False)  # type: ignore[misc]
NEUTRAL_PARAMETERS = {"best_of": 1, "use_beam_search": False}
"""These parameters of vLLM are accepted only with the values that ask for nothing."""
MAX_SAMPLING_PARAMETERS_LENGTH = 1 << 18

SPELLINGS = {
    **{flag(key): f"model.json's {key}" for key in ModelJson.__struct_fields__},
    **dict.fromkeys(("--device cpu", "--backend cpu"), "KIND_CPU in instance_group"),
}
"""Errors name options by their flags, which a repository's models do not take."""


class LanguageModel(TaskModel):
    WAITS_FOR_MODELS = False
    service: ModelService
    options: Options
    _max_num_seqs: int

    def __init__(self, source: ModelSource, context: RepositoryContext, registry: ModelRegistry) -> None:
        super().__init__(source, context)
        self._registry = registry
        self._budget = Charge(context.memory.models)
        """The repository counts the model's whole budget, which the model's own ledger then divides."""

    async def load(self) -> None:
        try:
            await self._start_service()
        except BaseException as error:
            self._budget.release()
            self._remove_resource_clients()
            if isinstance(error, StartupError):
                raise InvalidRequest(respell_options(error, SPELLINGS)) from None
            raise

    async def close(self) -> None:
        await super().close()
        if self._budget.size:  # A model that is being retired as the server stops is closed twice.
            with self._budget:
                await self._registry.unload(self.service)

    @property
    def throughput(self) -> Throughput:
        return Throughput(self._max_num_seqs, self._seconds.value, self._seconds.value / self._max_num_seqs)

    async def ready(self) -> bool:
        return not self.service.engine.fault()

    async def _start_service(self) -> None:
        memory = self.context.memory
        settings = read_model_json(self.source.model_file)
        share = settings.gpu_memory_utilization
        max_budget = read_budget(settings.memory, "memory in model.json") if settings.memory else memory.for_models
        if not 0 < max_budget <= memory.for_models:
            raise memory.model_refusal(max(max_budget, 1))

        async def reserve(startup: Startup) -> None:
            budget = max_budget
            if not settings.memory:
                budget = await startup.lower_budget(DEFAULT_CONTEXTS, int(share * memory.limit) if share else None)
            if budget > memory.for_models:
                raise memory.model_refusal(budget)
            self._budget.resize(budget)

        options = self._options(settings, max_budget)
        self.options = options
        self._max_num_seqs = options.max_num_seqs
        local = self.source.version_folder / settings.model
        self.service = await self._registry.load(
            self.name,
            str(local) if local.exists() else settings.model,
            options,
            reserve=reserve,
            default_gpu_memory=f"{share:%}" if share else None,
        )

    def _options(self, settings: Any, budget: int) -> Options:
        [group] = self.config.instance_group
        device = "cpu" if group.kind == group.KIND_CPU else self.context.device
        if group.kind == group.KIND_GPU:
            device = f"cuda:{group.gpus[0]}"
        given = {key: getattr(settings, key) for key in OPTION_KEYS}
        dtype = {"half": "float16", "float": "float32"}.get(settings.dtype, settings.dtype)
        given |= {"memory": str(budget), "threads": self.context.cores, "device": device, "dtype": dtype}
        if self.context.device == "cpu":  # The flag runs a repository that was written for GPUs as it is.
            given["gpu_memory"] = None
        return Options(**given)

    def _has_room(self) -> bool:
        return self.in_flight < self._max_num_seqs and self.tensor_account.free >= 0

    def _extra_request(self) -> InferRequest | None:
        """A client with nothing running gets one request into the engine, which shares its places fairly."""
        if self.in_flight >= 2 * self._max_num_seqs or self.tensor_account.free < 0:
            return None
        served = {request.client.id for request in self.running}
        return next((request for request in self.queue if request.client.id not in served), None)

    async def _serve(self, request: InferRequest) -> InferResponse:
        try:
            return await self._generate(request)
        except ForebayError as error:  # The service's finer codes have no counterpart among Triton's.
            code = Code.INVALID_ARGUMENT if isinstance(error, InvalidRequest) else Code.UNAVAILABLE
            raise ForebayError(str(error), code=code) from None

    async def _generate(self, request: InferRequest) -> InferResponse:
        """A stream never waits for its reader, since an answer's text is small and bounded."""
        switches = {name: bool(request.inputs[name].array().flat[0]) for name in SWITCHES if name in request.inputs}
        stream = switches.get("stream", False)
        prompt = _read_text(request, "text_input")
        if stream and not (self.decoupled and switches.get("exclude_input_in_output", True)):
            raise InvalidRequest("To stream, the model must be decoupled, and exclude_input_in_output cannot be false.")
        extras = [name for name in EXTRA_OUTPUTS if switches.get(f"return_{name}")]
        names = [name for name in request.requested_outputs if name == "text_output" or name in extras]
        sampling = _read_sampling(request, scored="cumulative_logprob" in extras)
        model_request = ModelRequest(inputs=[prompt], task=sampling, when_full="wait", quirks=QUIRKS)
        with await self.service.submit(model_request) as generation:
            if not stream:
                await generation.finished()
                echo = "" if switches.get("exclude_input_in_output") else prompt
                return InferResponse(_whole_answer(names, generation.outputs, echo))
            async for event in generation:
                if event.text or event.finish or extras:
                    request.respond(InferResponse(_answer_piece(names, generation.outputs, event), final=False))
        return InferResponse()


def _read_text(request: InferRequest, name: str) -> str:
    [string] = request.inputs[name].strings()
    try:
        return string.decode()
    except UnicodeDecodeError:
        raise InvalidRequest(f"{name} is not UTF-8. Send it as UTF-8.") from None


def _read_sampling(request: InferRequest, scored: bool) -> Sampling:
    try:
        given = {}
        for name, value in _sampling_parameters(request).items():
            if name in SAMPLING_TYPES and value is not None:
                given[name] = [value] if name == "stop" and isinstance(value, str) else value
            elif value not in (None, NEUTRAL_PARAMETERS.get(name)):
                raise InvalidRequest(f"The sampling parameter {quoted(name)} is not implemented. Leave it out.")
        settings = msgspec.convert(given, _SamplingJson, strict=False)  # Triton's clients send numbers as strings.
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidRequest(f"The sampling parameters are invalid: {error}.") from None
    return Sampling(**settings, priority=min(request.priority, 2**62), logprobs=0 if scored else None)


def _sampling_parameters(request: InferRequest) -> dict[str, Any]:
    """Return the JSON in the input sampling_parameters, or without that the request's own parameters."""
    if "sampling_parameters" not in request.inputs:
        return {name: value for name, value in request.parameters.items() if name not in ("priority", "timeout")}
    text = _read_text(request, "sampling_parameters")
    if len(text) > MAX_SAMPLING_PARAMETERS_LENGTH:
        raise InvalidRequest(f"sampling_parameters has over {MAX_SAMPLING_PARAMETERS_LENGTH} characters. Shorten it.")
    return msgspec.json.decode(text, type=dict[str, Any])


def _whole_answer(names: list[str], outputs: list[SequenceOutput], echo: str) -> Tensors:
    return _output_tensors(
        names,
        outputs,
        texts=[echo + "".join(output.texts()) for output in outputs],
        finishes=[output.finish for output in outputs],
        new_tokens=[len(output.tokens) for output in outputs],
        scored_tokens=[len(output.scores) for output in outputs],
    )


def _answer_piece(names: list[str], outputs: list[SequenceOutput], event: TokenEvent) -> Tensors:
    """Only the event's own choice has anything new."""
    own = event.output
    return _output_tensors(
        names,
        outputs,
        texts=[event.text if output is own else "" for output in outputs],
        finishes=[event.finish if output is own else None for output in outputs],
        new_tokens=[1 if output is own and event.token is not None else 0 for output in outputs],
        scored_tokens=[event.position + 1 if output is own else len(output.scores) for output in outputs],
    )


def _output_tensors(
    names: list[str],
    outputs: list[SequenceOutput],
    *,
    texts: list[str],
    finishes: list[object],
    new_tokens: list[int],
    scored_tokens: list[int],
) -> Tensors:
    """Make the named tensors. Each has an element for each choice, but for num_input_tokens, which has one."""
    tensors: Tensors = {}
    for name in names:
        match name:
            case "text_output":
                tensors[name] = from_strings(map(str.encode, texts), (len(outputs),))
            case "finish_reason":
                tensors[name] = from_strings((str(finish).encode() for finish in finishes), (len(outputs),))
            case "cumulative_logprob":
                sums = [output.scores.total(count) for output, count in zip(outputs, scored_tokens, strict=True)]
                tensors[name] = from_array(np.array(sums, np.float32))
            case "num_input_tokens":
                tensors[name] = from_array(np.array([len(outputs[0].prompt)], np.uint32))
            case "num_output_tokens":
                tensors[name] = from_array(np.array(new_tokens, np.uint32))
    return tensors
