"""Read a YAML file as dicts, lists and text, within limits on its size, its depth and its aliases."""

from __future__ import annotations

import os
from typing import Any, ClassVar, NamedTuple

import yaml

from porosx.errors import FileError, summary

MAX_BYTES = 1 << 20
MAX_VALUES = 50_000
MAX_DEPTH = 32
_TAG = "tag:yaml.org,2002:"


class _Extent(NamedTuple):
    """Of a node, with every alias in it expanded."""

    values: int
    characters: int
    depth: int


class _Loader(yaml.SafeLoader):
    """Reads every scalar as text, so that an input may be called `1`, `no` or `=`. Refuses a repeated key."""

    yaml_implicit_resolvers: ClassVar = {"<": yaml.SafeLoader.yaml_implicit_resolvers["<"]}  # type: ignore[misc]
    yaml_constructors: ClassVar = {  # type: ignore[misc]
        **{_TAG + name: yaml.SafeLoader.construct_scalar for name in ("str", "int", "float", "bool")},
        **{_TAG + name: yaml.SafeLoader.construct_yaml_seq for name in ("seq", "python/tuple")},
        _TAG + "map": yaml.SafeLoader.construct_yaml_map,
        _TAG + "null": yaml.SafeLoader.construct_yaml_null,
    }

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self._extents: dict[yaml.Node, _Extent] = {}
        self._values = self._characters = self._depth = self._deepest = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Counts as it goes, so that a refusal costs no more than the limits allow."""
        event = self.peek_event()
        if isinstance(event, yaml.AliasEvent):
            node: Any = super().compose_node(parent, index)
            if node not in self._extents:
                raise _refusal(f"the alias *{event.anchor} is inside the value that it stands for", event)
            self._count(self._extents[node], event)
            return node
        values, characters, deepest = self._values, self._characters, self._deepest
        self._deepest = 0
        self._count(_Extent(1, len(getattr(event, "value", "")), 1), event)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        self._extents[node] = _Extent(
            self._values - values, self._characters - characters, self._deepest - self._depth
        )
        self._deepest = max(self._deepest, deepest)
        self._check(node)
        return node

    def _count(self, extent: _Extent, event: yaml.Event) -> None:
        self._values += extent.values
        self._characters += extent.characters
        self._deepest = max(self._deepest, self._depth + extent.depth)
        if self._deepest > MAX_DEPTH:
            raise _refusal(f"it is nested too deeply; the limit is {MAX_DEPTH} levels", event)
        if self._values > MAX_VALUES or self._characters > MAX_BYTES:
            limits = f"{MAX_VALUES:,} values and {MAX_BYTES:,} characters"
            raise _refusal(f"it is too large, with its aliases expanded; the limits are {limits}", event)

    def _check(self, node: Any) -> None:
        if node.tag not in self.yaml_constructors and node.tag != _TAG + "merge":
            raise _refusal(f"a config has no use for the tag {node.tag.replace(_TAG, '!!')}; remove it", node)
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if not isinstance(key, yaml.ScalarNode):
                raise _refusal("a key must be a name, not a list or a mapping", key)
            if key.value in seen:
                raise _refusal(f"{key.value} is given twice", key)
            seen.add(key.value)


def _refusal(problem: str, place: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=place.start_mark)


def read_documents(path: str | os.PathLike[str]) -> list[Any]:
    """The documents that are not empty. Every fault is a `FileError`."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise FileError(f"the config file {path} cannot be read: {cause}") from None
    if len(content) > MAX_BYTES:
        raise FileError(f"{path} is too large for a config file; the limit is {MAX_BYTES:,} bytes")
    try:
        return [one for one in yaml.load_all(content, _Loader) if one]
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; indent with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        if "'`'" in str(error.problem):
            hint = "; remove the ``` lines that Markdown puts around code"
        if "\N{NO-BREAK SPACE}".encode() in content:
            hint = "; the file has no-break spaces, as text from a web page does: replace them with spaces"
        problem = ", ".join(filter(None, [error.context, error.problem]))
        raise FileError(f"{path}{line}: {problem[:300]}{hint}") from None
    except yaml.YAMLError as error:
        raise FileError(f"{path} is not UTF-8 or UTF-16 text ({summary(error)}); save it as UTF-8") from None
    except (ValueError, OverflowError):  # The scanner passes these numbers to `chr` and `int` unchecked.
        raise FileError(f"{path} has a \\U escape or a %YAML version that is out of range") from None
