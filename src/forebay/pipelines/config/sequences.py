"""The defaults and the checks of a config's `sequence_batching`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tritonclient.grpc.model_config_pb2 import DataType, ModelSequenceBatching

from forebay.pipelines.config.files import Config, path_inside
from forebay.runtime.errors import InvalidRequest

DEFAULT_IDLE_MICROSECONDS = 1_000_000
_Control = ModelSequenceBatching.Control
_VALUE_FIELDS = {"int32_false_true": "TYPE_INT32", "fp32_false_true": "TYPE_FP32", "bool_false_true": "TYPE_BOOL"}
_ID_TYPES = "TYPE_UINT64", "TYPE_INT64", "TYPE_UINT32", "TYPE_INT32", "TYPE_STRING"


def control_data_type(control: Any) -> int:
    if control.kind == _Control.CONTROL_SEQUENCE_CORRID:
        return int(control.data_type)
    return next(int(DataType.Value(name)) for field, name in _VALUE_FIELDS.items() if getattr(control, field))


def false_and_true(control: Any) -> Sequence[float]:
    return next(list(getattr(control, field)) for field in _VALUE_FIELDS if getattr(control, field))


def sequence_problems(config: Config, completed: bool) -> Iterator[str]:
    """Fill in the idle timeout, and yield each problem."""
    if not config.HasField("sequence_batching"):
        return
    settings = config.sequence_batching
    settings.max_sequence_idle_microseconds = settings.max_sequence_idle_microseconds or DEFAULT_IDLE_MICROSECONDS
    if not 0 <= settings.direct.minimum_slot_utilization <= 1:
        yield "sequence_batching's minimum_slot_utilization must be from 0 to 1."
    if settings.oldest.max_candidate_sequences < 0:
        yield "sequence_batching's max_candidate_sequences must be 0 or more."
    size_is_known = completed or config.max_batch_size
    if size_is_known and not all(0 < size <= config.max_batch_size for size in settings.oldest.preferred_batch_size):
        yield "Each preferred_batch_size must be from 1 to max_batch_size."
    yield from _name_problems(config)
    kinds = Counter(control.kind for entry in settings.control_input for control in entry.control)
    if max(kinds.values(), default=0) > 1:
        yield "sequence_batching has two control inputs of one kind. Remove one."
    for entry in settings.control_input:
        yield from _control_problems(entry)
    for state in settings.state:
        yield from _state_problems(state)


def _name_problems(config: Config) -> Iterator[str]:
    settings = config.sequence_batching
    inputs = [entry.name for entry in settings.control_input] + [state.input_name for state in settings.state]
    outputs = [state.output_name for state in settings.state]
    if not all((*inputs, *outputs)):
        yield "Each control_input needs a name, and each state an input_name and an output_name."
    declared = Counter([*inputs, *{entry.name for entry in config.input}])
    for name in [name for name in inputs if declared[name] > 1] + [name for name in outputs if outputs.count(name) > 1]:
        yield f"The server supplies {name!r} for sequence_batching, and the config has it twice. Remove one."


def _control_problems(entry: Any) -> Iterator[str]:
    if len(entry.control) != 1 or entry.control[0].kind not in _Control.Kind.values():
        yield f"The control_input {entry.name!r} needs exactly one control, of a kind such as CONTROL_SEQUENCE_START."
        return
    control = entry.control[0]
    lengths = [len(getattr(control, field)) for field in _VALUE_FIELDS if getattr(control, field)]
    if control.kind != _Control.CONTROL_SEQUENCE_CORRID:
        if lengths != [2]:
            yield f"The control_input {entry.name!r} needs two values in one of {', '.join(_VALUE_FIELDS)}."
    elif lengths or control.data_type not in map(DataType.Value, _ID_TYPES):
        yield f"The control_input {entry.name!r} needs no values, and a data_type among {', '.join(_ID_TYPES)}."


def _state_problems(state: Any) -> Iterator[str]:
    name = state.input_name
    if state.data_type not in DataType.values()[1:] or not all(size == -1 or size > 0 for size in state.dims):
        yield f"The state {name!r} needs a data_type, and dims that are -1 or positive."
    if len(state.initial_state) > 1:
        yield f"The state {name!r} has more than one initial_state. Keep one."
    for initial in state.initial_state:
        fits = len(initial.dims) == len(state.dims) and all(
            size >= 0 and declared in (-1, size) for size, declared in zip(initial.dims, state.dims, strict=True)
        )
        if initial.data_type != state.data_type or not fits:
            yield f"The initial_state of {name!r} needs the state's data_type and dims, with a size in place of any -1."
        source = initial.WhichOneof("state_data")
        if not source:
            yield f"The initial_state of {name!r} needs zero_data or a data_file."
        elif source == "data_file":
            try:
                path_inside(Path(), initial.data_file, "data_file")
            except InvalidRequest as error:
                yield str(error)
