"""Gives a template a message's content in the shape that it reads: one string, or a list of parts.

The syntax tree tells whether a template reads parts at all. It cannot tell for which messages: a template may loop over
the user's content and concatenate the assistant's, or slice the system message off first. So such a template gets a
`TwoWayContent`, which is right for either use.
"""

from collections.abc import Iterator
from typing import Any, Self, SupportsIndex

from jinja2 import nodes

Part = dict[str, str]
WRITTEN_TYPES = "text", "image"
"""The types of the parts that make up a message's string. `image_tags.py` explains an image's tag."""


def as_parts(content: str | list[Part]) -> list[Part]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def as_string(content: str | list[Part]) -> str:
    """An image is its tag. Other parts that are not text are left out, unless `layout.parts_as_text` has run."""
    if isinstance(content, str):
        return content
    return "\n".join(part[part["type"]] for part in content if part["type"] in WRITTEN_TYPES)


def join_contents(*contents: str | list[Part]) -> str:
    return "\n\n".join(filter(None, map(as_string, contents)))


class TwoWayContent(str):
    """A string to print, trim or search, and a list of parts to loop over.

    Where both readings make sense (`is string`, length), it has the shape that the client sent, so a template
    that handles both takes the branch that it takes in transformers.
    """

    _parts: list[Part]
    poses_as_list: bool
    read_as_list: bool

    def __new__(cls, content: str | list[Part]) -> Self:
        self = super().__new__(cls, as_string(content))
        self._parts = as_parts(content)
        self.poses_as_list = not isinstance(content, str)
        self.read_as_list = False
        return self

    def __iter__(self) -> Iterator[Any]:
        self.read_as_list = True
        yield from self._parts

    def __getitem__(self, key: SupportsIndex | slice) -> Any:
        if isinstance(key, slice):
            self.read_as_list = True
            section = TwoWayContent(super().__getitem__(key))
            section._parts = self._parts[key]
            section.poses_as_list = self.poses_as_list
            return section
        if self.poses_as_list or key == 0:
            self.read_as_list = True
            return self._parts[key]
        return super().__getitem__(key)

    def __len__(self) -> int:
        return len(self._parts) if self.poses_as_list else super().__len__()


def is_string(value: object) -> bool:
    """Jinja's `is string` test."""
    return not value.poses_as_list if isinstance(value, TwoWayContent) else isinstance(value, str)


def reads_parts(tree: nodes.Template) -> bool:
    """Whether the template loops over a message's content, or picks a part or a part's field out of it.

    Scopes are ignored. That errs toward yes, which is harmless, since `TwoWayContent` is still a string.
    """
    bindings = list(_bindings(tree))
    aliases: set[str] = set()
    while found := {name for name, value in bindings if _is_content(value, aliases)} - aliases:
        aliases |= found
    return any(_is_content(sequence, aliases) for sequence in _sequences(tree))


def _bindings(tree: nodes.Template) -> Iterator[tuple[str, nodes.Node]]:
    """Each variable, namespace attribute or macro parameter, with an expression that it is given."""
    for assign in tree.find_all(nodes.Assign):
        if isinstance(assign.target, nodes.Name):
            yield assign.target.name, assign.node
        elif isinstance(assign.target, nodes.NSRef):
            yield assign.target.attr, assign.node
    for block in tree.find_all(nodes.With):
        yield from ((t.name, v) for t, v in zip(block.targets, block.values, strict=True) if isinstance(t, nodes.Name))
    parameters = {macro.name: [arg.name for arg in macro.args] for macro in tree.find_all(nodes.Macro)}
    for call in tree.find_all(nodes.Call):
        yield from ((keyword.key, keyword.value) for keyword in call.kwargs)
        if isinstance(call.node, nodes.Name):
            yield from zip(parameters.get(call.node.name, ()), call.args, strict=False)


def _sequences(tree: nodes.Template) -> Iterator[nodes.Node | None]:
    """The expressions that the template treats as lists of records."""
    yield from (loop.iter for loop in tree.find_all(nodes.For))
    yield from (f.node for f in tree.find_all(nodes.Filter) if f.name in ("map", "selectattr", "rejectattr"))
    for node in tree.find_all((nodes.Getattr, nodes.Getitem)):
        match node:
            case nodes.Getattr(node=nodes.Getitem(node=sequence), attr="text" | "type"):
                yield sequence
            case nodes.Getitem(node=nodes.Getitem(node=sequence), arg=nodes.Const(value="text" | "type")):
                yield sequence


def _is_content(node: nodes.Node | None, aliases: set[str]) -> bool:
    match node:
        case nodes.Name(name=name):
            return name in aliases
        case (
            nodes.Getattr(attr=name)
            | nodes.Getitem(arg=nodes.Const(value=name))
            | nodes.Call(node=nodes.Getattr(attr="get"), args=[nodes.Const(value=name), *_])
        ):
            return name == "content" or name in aliases
        case nodes.Filter(node=inner) | nodes.Getitem(node=inner, arg=nodes.Slice()):
            return _is_content(inner, aliases)
        case nodes.CondExpr(expr1=left, expr2=right) | nodes.BinExpr(left=left, right=right):
            return _is_content(left, aliases) or _is_content(right, aliases)
    return False
