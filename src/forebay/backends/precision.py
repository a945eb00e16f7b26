"""The format in which each weight is kept. Both back ends follow this rule, so that they run the same numbers."""

from forebay.config.options import Precision
from forebay.models.layers import Weight
from forebay.models.weights.checkpoint import WeightSource
from forebay.models.weights.formats import FLOATS, Q4, Q6, Q8, WeightFormat
from forebay.runtime.errors import StartupError


class FormatChoice:
    def __init__(self, source: WeightSource, precision: Precision, is_draft: bool = False) -> None:
        """A draft that is quantized already stays as it is, whatever the options ask for its target."""
        self._source = source
        self._precision = precision
        if source.format.scales and not is_draft and (precision.quantize != "none" or precision.dtype != "auto"):
            flag = "--dtype" if precision.quantize == "none" else "--quantize"
            raise StartupError(f"These weights are quantized already, and are kept as they are. Leave {flag} out.")

    def for_weight(self, weight: Weight) -> WeightFormat:
        stored = self._source.format_of(weight)
        asked = {"int8": Q8, "int4": Q6 if weight.sensitive else Q4}.get(self._precision.quantize)
        if weight.exact or not weight.quantizable:
            asked = None
        return stored if stored.scales else asked or FLOATS.get(self._precision.dtype, stored)


def too_large(weight: Weight, target: WeightFormat) -> StartupError:
    kind, flag = ("a block of codes", "--quantize") if target.scales else (target.name, "--dtype")
    return StartupError(f"{weight.name} has values too large for {kind}. Leave {flag} out.")
