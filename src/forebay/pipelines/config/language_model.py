"""The inputs and outputs that every language model has. They are those of Triton's vLLM backend."""

from collections.abc import Iterator

from forebay.pipelines.config.files import Config

EXTRA_OUTPUTS = {
    "finish_reason": "STRING",
    "cumulative_logprob": "FP32",
    "num_input_tokens": "UINT32",
    "num_output_tokens": "UINT32",
}
SWITCHES = ["stream", "exclude_input_in_output", *(f"return_{name}" for name in EXTRA_OUTPUTS)]
INPUTS = {"text_input": "STRING", "sampling_parameters": "STRING"} | dict.fromkeys(SWITCHES, "BOOL")
OUTPUTS = {"text_output": "STRING"} | EXTRA_OUTPUTS


def set_tensors(config: Config) -> Iterator[str]:
    """Give a config the tensors, and yield the problems with those that it had."""
    if config.max_batch_size:
        yield "max_batch_size must be 0 for a language model, whose engine batches by itself."
    if not config.HasField("model_transaction_policy"):
        config.model_transaction_policy.decoupled = True
    for side, known in (("input", INPUTS), ("output", OUTPUTS)):
        for entry in getattr(config, side):
            if entry.name not in known:
                yield f"A language model has no {side} {entry.name!r}. It has {', '.join(known)}."
        config.ClearField(side)
    for name, data_type in INPUTS.items():
        config.input.add(name=name, data_type=f"TYPE_{data_type}", dims=[1], optional=name != "text_input")
    for name, data_type in OUTPUTS.items():
        config.output.add(name=name, data_type=f"TYPE_{data_type}", dims=[-1])
