"""What each tensor, and the KV, is kept and multiplied as."""

from forebay.backends.cpu.operands import Operand, operand
from forebay.errors import StartupError
from forebay.models.checkpoint import Source
from forebay.models.formats import FLOAT32, FLOATS, INT8, INT16, Q4, Q6, Q8
from forebay.models.ops import Model, Tensor
from forebay.options import Precision


class Formats:
    def __init__(self, model: Model, checkpoint: Source, precision: Precision) -> None:
        self._model, self._checkpoint, self._precision = model, checkpoint, precision
        self._rounding = precision.activations == "auto"
        if checkpoint.format.scales and (precision.quantize != "none" or precision.dtype != "auto"):
            flag = "--dtype" if precision.quantize == "none" else "--quantize"
            raise StartupError(f"These weights are quantized already, and are kept as they are. Leave {flag} out.")

    @property
    def kv(self) -> Operand:
        wide = (
            self._precision.quantize == "none" and FLOATS.get(self._precision.dtype, self._checkpoint.format) is FLOAT32
        )
        return operand(INT8 if self._precision.kv_cache_dtype == "int8" else FLOAT32 if wide else INT16, self._rounding)

    def of(self, weight: Tensor) -> Operand:
        """No later layer averages out the head's errors, so it gets more bits. Learnt positions are few, and keep theirs."""
        model, stored, quantize = self._model, self._checkpoint.format_of(weight), self._precision.quantize
        if stored.scales or (model.positions and weight in model.positions.weights and quantize != "none"):
            return operand(stored, self._rounding)
        kept = {"int8": Q8, "int4": Q6 if weight in model.head.weights else Q4}.get(quantize)
        return operand(kept or FLOATS.get(self._precision.dtype, stored), self._rounding)
