"""Fingerprints of what answered a batch, so that a resumed run never mixes its answers with another model's.

Files count by their content, so a model that has been moved, renamed or downloaded again is the same model.
"""

from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from forebay.api.batch.lines import Addons
from forebay.config.options import Options, Precision, changed, flag
from forebay.inputs.chat.template_files import read_override, stored_templates
from forebay.models import hub
from forebay.models.adapters.prefix_store import PrefixStore
from forebay.models.cache import digest_of, name_for, state_of
from forebay.models.files import tokenizer_files
from forebay.models.layers import Rotary
from forebay.models.model import find_all
from forebay.models.pooling_files import LAYER_CONFIGS, LAYER_WEIGHTS
from forebay.models.preprocessor import PREPROCESSOR_CONFIG, PROCESSOR_CONFIG
from forebay.models.registry import has_tower, is_encoder_decoder, read_model
from forebay.models.weights.ambiguity import ADAPTER_FILES
from forebay.models.weights.checkpoint import shards
from forebay.models.weights.gguf.index import read_index
from forebay.models.weights.quantized.config import SETTINGS_FILES
from forebay.runtime.errors import ForebayError, InvalidRequest, StartupError

HASH_DIGITS = 12
DECISIVE_OPTIONS = (
    *(field.name for field in fields(Precision) if field.name != "weight_compression"),
    "chat_template_content_format",
    "tool_call_parser",
    "reasoning_parser",
    "image_max_tokens",
)
"""These options change a finished answer, as --max-model-len does for some models. The others change only its speed,
or which requests fit."""
CONFIGURATION_FILES = (
    "added_tokens.json",
    "config.json",
    "config_sentence_transformers.json",
    "generation_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "*Pooling/config.json",
    *LAYER_CONFIGS,
    *LAYER_WEIGHTS,
    *SETTINGS_FILES,
)
"""Adding a pattern here stops the outputs of models that have such a file from resuming."""


class Fingerprint(NamedTuple):
    """Each result's `id` holds these hashes, so their order and what goes into them are part of the output's format."""

    weights: str
    configuration: str
    chat_template: str
    options: str
    addons: str
    """This covers only what the line uses, so a line with text alone resumes with any vision tower or none."""


DIFFERENCES = Fingerprint(
    weights="other weights",
    configuration="another config, generation config or tokenizer",
    chat_template="another chat template",
    options=f"other values of {', '.join(map(flag, DECISIVE_OPTIONS))} or --max-model-len (through rotary scaling)",
    addons="another LoRA adapter, soft prompt, mmproj file or image processor",
)


class Provenance:
    """Makes fingerprints. A file is found and read only when a fingerprint first needs it."""

    def __init__(self, model: str, options: Options) -> None:
        self.model = model
        self._options = options
        self._states: dict[Path, str] = {}
        self._adapters: dict[tuple[str | None, str | None], tuple[list[Path], str]] = {}

    def fingerprint(self, addons: Addons) -> Fingerprint:
        """Return the fingerprint for a line. Raise if its adapter has changed during this run."""
        fingerprint = self._with_adapter(addons.model, addons.prefix_id)
        if addons.has_images and self._tower:
            return fingerprint._replace(addons=_hash([fingerprint.addons, self._tower]))
        return fingerprint

    def check_unchanged(self) -> None:
        """Call this once the model has loaded, to be sure that the engine read the files that were hashed."""
        self._check_unchanged(list(self._states))

    def _with_adapter(self, requested_model: str | None, prefix_id: str | None) -> Fingerprint:
        lora = requested_model if requested_model in self._options.loras else None
        if (lora, prefix_id) not in self._adapters:
            paths = self._lora_files(lora) + self._soft_prompt_files(prefix_id)
            if not paths:
                return self._base
            self._adapters[lora, prefix_id] = paths, self._hash_files(paths)
        paths, adapter = self._adapters[lora, prefix_id]
        self._check_unchanged(paths)
        return self._base._replace(addons=adapter)

    @cached_property
    def _folder(self) -> Path:
        return hub.locate(self.model, self._options.revision, mmproj=self._options.wanted_mmproj)

    @cached_property
    def _tower(self) -> str | None:
        """A hash of the files that only images depend on, or None if the model is served without a vision tower."""
        if not (self._options.max_images and has_tower(self._folder)):
            return None
        if index := read_index(self._folder):
            return self._hash_files([Path(index.files[-1])])
        settings = self._folder / PREPROCESSOR_CONFIG, self._folder / PROCESSOR_CONFIG
        return self._hash_files([path for path in settings if path.exists()])

    @cached_property
    def _base(self) -> Fingerprint:
        options = self._options
        folder = self._folder
        index = read_index(folder)
        if index:  # A GGUF file holds its config and its tokenizer too.
            weights = [Path(file) for file in index.files]
            if index.projector_type:
                weights.pop()  # The mmproj file counts only for lines with images.
            configuration = []
        else:
            weights = [folder / name for name in shards(folder)]
            configuration = [path for pattern in CONFIGURATION_FILES for path in sorted(folder.glob(pattern))]
            configuration += [folder / name for name in tokenizer_files(folder) if name not in CONFIGURATION_FILES]
        override = options.chat_template
        templates = read_override(override) if override else sorted(stored_templates(folder).items())
        # Options at their defaults are left out, so that adding an option to Forebay keeps old outputs valid.
        decisive = [(name, getattr(options, name)) for name in sorted(changed(options)) if name in DECISIVE_OPTIONS]
        return Fingerprint(
            weights=self._hash_files(weights),
            configuration=self._hash_files(configuration),
            chat_template=_hash(templates),
            options=_hash(decisive + _rescaled_rotaries(folder, options.max_model_len)),
            addons=self._hash_files([]),
        )

    def _lora_files(self, name: str | None) -> list[Path]:
        if name is None:
            return []
        folder = hub.locate_adapter(self._options.loras[name])
        templates = [file for file in hub.ADAPTER_TEMPLATE_FILES if (folder / file).exists()]
        return [folder / file for file in (*ADAPTER_FILES, *templates)]

    def _soft_prompt_files(self, prefix_id: str | None) -> list[Path]:
        if prefix_id is None or not self._options.prefix_store_path:
            return []
        root = Path(self._options.prefix_store_path)
        try:
            store = PrefixStore(root, width=0, max_tokens=0, max_stored=0, has_encoder=self._has_encoder)
            versions = store.versions(prefix_id)
        except InvalidRequest:  # The route refuses this line, with the cause.
            return []
        return [root / prefix_id / version.name for version in versions]

    @cached_property
    def _has_encoder(self) -> bool:
        return is_encoder_decoder(self._folder)

    def _hash_files(self, paths: list[Path]) -> str:
        for path in paths:
            self._states.setdefault(path, state_of(path))
        try:
            return _hash([digest_of(path).hex() for path in paths])
        except OSError as error:
            raise StartupError(f"Cannot read {error.filename}: {error.strerror}. Check the model or adapter.") from None

    def _check_unchanged(self, paths: list[Path]) -> None:
        for path in paths:
            if state_of(path) != self._states[path]:
                raise ForebayError(f"{path} changed while the batch was running. Run the same command again.")


def _rescaled_rotaries(folder: Path, max_model_len: int | None) -> list[tuple[tuple[float, ...], float]]:
    """Under dynamic scaling or LongRoPE, a longer context changes the rotary frequencies, and so every answer."""
    if max_model_len is None:
        return []
    rotaries = find_all(read_model(folder, max_model_len), Rotary)
    if rotaries == find_all(read_model(folder), Rotary):
        return []
    return [(rotary.frequencies, rotary.magnitude) for rotary in rotaries]


def _hash(facts: object) -> str:
    return name_for(facts)[:HASH_DIGITS]
