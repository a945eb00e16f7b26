"""The metrics that every model has, whether or not it is loaded."""

from collections.abc import Iterator
from typing import get_args

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from forebay.serving.listing import State
from forebay.serving.registry import ModelRegistry


def model_gauges(registry: ModelRegistry) -> Iterator[Metric]:
    def gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"forebay:model_{name}", text, labels=["model_name", "engine", *labels])

    states = gauge("state", "1 for the state that the model is in.", "state")
    reserved = gauge("reserved_bytes", "The part of the budget that is guaranteed to the model.")
    used = gauge("used_bytes", "What the model holds now.")
    for model in registry.models:
        for state in get_args(State):
            states.add_metric([model.name, "0", state], state == model.state)
        reserved.add_metric([model.name, "0"], model.reserved_bytes)
        used.add_metric([model.name, "0"], model.used_bytes)
    yield from (states, reserved, used)
