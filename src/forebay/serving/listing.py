"""The state of each model that a server lists."""

import math
import time
from dataclasses import dataclass, field
from typing import Literal

from forebay.config.catalog import ModelSpec
from forebay.runtime.pins import Pins
from forebay.serving.service import ModelService

State = Literal["unloaded", "loading", "ready", "unloading", "failed"]


@dataclass(eq=False)
class ListedModel:
    spec: ModelSpec
    state: State = "unloaded"
    """A model that is `unloading` finishes its requests. New ones wait until it is ready again."""
    error: str | None = None
    """Why the state is `failed`."""
    service: ModelService | None = None
    task: str | None = None
    max_model_len: int | None = None
    """This is known once the model has been loaded, and is kept when it is unloaded."""
    takes_images: bool = False
    """This is known and kept likewise."""
    active: int = 0
    """The requests that hold the service."""
    waiting: int = 0
    """The requests that wait for the model to load."""
    last_used: float = -math.inf
    """The time on the event loop's clock at which a request last began or ended."""
    created: int = field(default_factory=lambda: int(time.time()))
    pins: Pins = field(default_factory=Pins)
    """Each active request holds one. A repository unloads its models by these."""

    def __post_init__(self) -> None:
        self.task = self.spec.task

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def ready(self) -> bool:
        return self.state == "ready"

    @property
    def users(self) -> int:
        return self.active + self.waiting

    @property
    def adapters(self) -> list[str]:
        """The names of the model's LoRA adapters."""
        if self.service:
            return list(self.service.loras.named) if self.service.loras else []
        return list(self.spec.options.loras)

    @property
    def names(self) -> list[str]:
        return [self.name, *self.spec.aliases]

    @property
    def reserved_bytes(self) -> int:
        """The model's guaranteed part of the budget."""
        return self.service.plan.budget if self.service else 0

    @property
    def used_bytes(self) -> int:
        """What the model takes now, with any KV pages that it has borrowed."""
        if not self.service:
            return 0
        plan = self.service.plan
        loaded = sum(plan.fixed[part] for part in ("runtime", "weights", "workspace"))
        return loaded + self.service.engine.pages_touched * plan.page_bytes + self.service.ledger.used

    def serve(self, service: ModelService) -> None:
        """Take a service that has just been loaded."""
        self.service = service
        self.state = "ready"
        self.error = None
        self.task = service.task
        self.max_model_len = service.limits.max_model_len
        self.takes_images = service.limits.images is not None

    def fail(self, error: str) -> None:
        self.state = "failed"
        self.error = error
