"""Finds a model's chat templates. The first place that has any supplies them all, as in transformers."""

import logging
from pathlib import Path

import msgspec

from forebay.models.files import how_to_restore, read_settings, read_text
from forebay.runtime.errors import StartupError

log = logging.getLogger(__name__)
DEFAULT = "default"
TOOL_USE = "tool_use"
ENCODER_DECODER_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.content }}"
    "{% if not loop.last %}{{ '\\n\\n' }}{% endif %}{% endfor %}{{ eos_token }}"
)
"""Encoder-decoders have no templates, and were tuned on plain texts. One message is the same prompt as its text."""
# transformers reads the last two only for processors, so they must not outrank the tokenizer's own.
_JSON_FILES = ("tokenizer_config.json", "chat_template.json", "processor_config.json")


class _Named(msgspec.Struct):
    name: str
    template: str


def stored_templates(folder: Path) -> dict[str, str]:
    """Returns each template's source by its name."""
    default_file = folder / "chat_template.jinja"
    files = {DEFAULT: default_file} if default_file.exists() else {}
    files |= {path.stem: path for path in folder.glob("additional_chat_templates/[!.]*.jinja")}
    if files:
        return {name: read_text(path) for name, path in files.items()}
    return next(filter(None, (_from_json(folder / name) for name in _JSON_FILES)), {})


def read_override(path: Path) -> str:
    """Reads the file of --chat-template, and warns of trailing whitespace that would end up in every prompt."""
    source = read_text(path, "Give --chat-template the path of a Jinja file.")
    body = source.rstrip()
    if not body:
        raise StartupError(f"{path} is empty. Save the template in it, or drop --chat-template.")
    # Jinja drops the file's last newline, and one that follows a tag.
    rest = source[len(body) :].removesuffix("\n")
    if body.endswith(("%}", "#}")):
        rest = rest.removeprefix("\n")
    if rest and not body.endswith(("-%}", "-#}", "-}}")):
        log.warning(
            "%s ends in blank lines or spaces, so every prompt ends in %r. If not meant, delete them.", path, rest
        )
    return source


def _from_json(path: Path) -> dict[str, str]:
    entry = read_settings(path).get("chat_template") or {}
    try:
        if isinstance(entry, str):
            return {DEFAULT: entry}
        if isinstance(entry, list):
            return {named.name: named.template for named in msgspec.convert(entry, list[_Named])}
        return msgspec.convert(entry, dict[str, str])
    except msgspec.ValidationError as error:
        raise StartupError(f"chat_template in {path} is malformed: {error}. {how_to_restore(path)}") from error
