"""The one cache that soft prompts and LoRA adapters share: its part of the memory plan, and how it is opened."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from forebay.config.options import Options
from forebay.inputs.chat.templates import ChatTemplates
from forebay.memory.ledger import Ledger
from forebay.memory.limits import MIB
from forebay.models.adapters.lora import LoraReader
from forebay.models.model import LanguageHead, Model
from forebay.runtime.errors import InvalidRequest, StartupError
from forebay.serving.resources.cache import ResourceCache
from forebay.serving.resources.loras import LoraRegistry, loading_bytes
from forebay.serving.resources.soft_prompts import SoftPromptConfig, SoftPrompts
from forebay.serving.supervision.engine_client import EngineClient


@dataclass(frozen=True)
class Adapters:
    soft_prompts: SoftPrompts | None = None
    loras: LoraRegistry | None = None


class AdapterPlan:
    def __init__(self, options: Options, model: Model, folder: Path | None) -> None:
        """`folder` holds the model. A plan that is never opened needs none."""
        needs_language_head = options.prefix_store_path or options.uses_lora or options.draft_model
        if needs_language_head and not isinstance(model.head, LanguageHead):
            raise StartupError("An encoder takes no soft prompts, LoRA adapters or draft model. Leave those flags out.")
        if options.draft_model and model.encoder:
            raise StartupError("An encoder-decoder takes no draft model. Leave --draft-model out.")
        self._options = options
        self._soft_prompts = SoftPromptConfig.of(options, model)
        shards = options.tensor_parallel_size
        self._reader = LoraReader(model, options.max_lora_rank, folder, shards) if options.uses_lora else None

    def accounts(self, context: int) -> dict[str, int]:
        """Return the sizes of the memory accounts that adapters need, which are none if adapters are off."""
        loading = self._soft_prompts.loading_bytes(context) if self._soft_prompts else 0
        loading += loading_bytes(self._reader) if self._reader else 0
        return {"adapters": self._options.prompt_cache_size_mb * MIB, "loading": loading} if loading else {}

    def open(
        self, context: int, ledger: Ledger, engine: EngineClient, templates: ChatTemplates, stack: ExitStack
    ) -> Adapters:
        if not (self._soft_prompts or self._reader):
            return Adapters()
        cache = ResourceCache(ledger["adapters"], engine)
        loading = ledger["loading"]
        loading.largest = loading.limit
        soft_prompts = None
        if self._soft_prompts:
            soft_prompts = SoftPrompts(self._soft_prompts, context, cache, loading, engine)
            stack.callback(soft_prompts.close)
        loras = None
        if self._reader:
            changeable = self._options.allow_lora_loading
            loras = LoraRegistry(
                self._reader, cache, loading=loading, engine=engine, templates=templates, changeable=changeable
            )
            stack.callback(loras.close)
        return Adapters(soft_prompts, loras)


async def load_given(loras: LoraRegistry, options: Options, model_name: str) -> None:
    """Load the adapters that --lora-modules names."""
    for name, source in options.loras.items():
        if name == model_name:
            raise StartupError(f"--lora-modules gives an adapter the model's own name, {name!r}. Choose another.")
        try:
            await loras.load(name, source)
        except InvalidRequest as error:
            raise StartupError(f"--lora-modules {name}: {error}") from None
