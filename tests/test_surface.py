"""What later releases must keep: Python's names, and each command's flags and defaults. test_openapi.py has the routes.

After a deliberate change, run `python -m tests.test_surface > tests/surface.txt`, and read the difference.
"""

import dataclasses
import enum
import inspect
from pathlib import Path

import forebay
from forebay.cli import app, launcher, triton_flags
from forebay.config.options import flag

COMMANDS = "serve", "chat", "batch", "plan", "check", "bench"


def parameters(function):
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"]
    return str(inspect.Signature(bare))


def members(kind):
    if issubclass(kind, enum.Enum):
        return [f"{each.name} = {each.value!r}" for each in kind]
    if issubclass(kind, Exception):
        return [f"is a {kind.__base__.__name__}"]
    record = dataclasses.is_dataclass(kind)
    fields = {each.name: each.default for each in dataclasses.fields(kind)} if record else {}
    found = [name if default is dataclasses.MISSING else f"{name} = {default!r}" for name, default in fields.items()]
    if kind in (forebay.LLM, forebay.Executor, forebay.BatchManager):  # Callers make no others but records.
        found.append(f"__init__{parameters(kind.__init__)}")
    for name, member in inspect.getmembers(kind):
        if not name.startswith("_") and name not in fields:
            found.append(name + parameters(member) if callable(member) else name)
    return found


def flags(command):
    for argument in app[command].assemble_argument_collection(default_parameter=app.default_parameter):
        if not argument.children:
            default = argument.field_info.default
            yield " ".join(argument.names) + ("" if default is inspect.Parameter.empty else f" = {default!r}")


def surface():
    parts = {name: members(getattr(forebay, name)) for name in forebay.__all__ if name != "__version__"}
    parts |= {f"forebay {command}": sorted(flags(command)) for command in COMMANDS}
    for command, module in (("text-generation-launcher", launcher), ("tritonserver", triton_flags)):
        settings = (module.SETTINGS | module.OWN_SETTINGS).items()
        parts[command] = sorted(f"{flag(name)} = {default!r}" for name, (_, default, _) in settings)
    return [line for name, lines in parts.items() for line in (name, *(f"    {each}" for each in lines))]


def test_the_public_surface_is_the_one_on_record():
    assert {name for name in app if not name.startswith("-")} == set(COMMANDS)
    assert {name for names in forebay._HOMES.values() for name in names} == set(forebay.__all__) - {"__version__"}
    assert surface() == Path(__file__).with_name("surface.txt").read_text().splitlines()


if __name__ == "__main__":
    print(*surface(), sep="\n")
