"""The objects that a TorchScript program touches, as the interpreter sees them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from porosx.capture.torchscript.nodes import Type


@dataclass(eq=False)
class Instance:
    """An object that the program made itself."""

    fields: dict[str, Any] = field(default_factory=dict)


class Held:
    """A submodule of the model, or an object that one holds.

    Python cannot receive such an object where the source of its class is missing, so it is known by
    the way to it from the nearest module.
    """

    def __init__(self, module: Any, steps: tuple[tuple[str, Type], ...] = ()) -> None:
        self.module = module
        self._steps = steps
        self._fields: dict[str, Any] = {}

    def get(self, name: str, of: Type) -> Any:
        if name not in self._fields:
            self._fields[name] = self._read(name, of)
        return self._fields[name]

    def unwrapped(self) -> Any:
        """The module or object itself."""
        return _follow(self.module, self._steps) if self._steps else self.module

    def _read(self, name: str, of: Type) -> Any:
        steps = (*self._steps, (name, of))
        optional = of.kind() == "OptionalType"
        inner = of.getElementType() if optional else of
        is_object = inner.kind() in ("ClassType", "InterfaceType")
        if not self._steps and (not is_object or name in dict(torch._C.ModuleDict(self.module).items())):
            found = self.module.getattr(name)
            return Held(found) if is_object else found
        if not is_object:
            return _follow(self.module, steps)
        return None if optional and _follow(self.module, steps, is_none=True) else Held(self.module, steps)


def _follow(module: Any, steps: tuple[tuple[str, Type], ...], is_none: bool = False) -> Any:
    """The attribute at the end of `steps`, or whether it is None."""
    graph: Any = torch._C.Graph()
    value = graph.addInput().setType(module._type())
    for name, of in steps:
        if value.type().kind() == "OptionalType":
            cast = graph.insertNode(graph.create("prim::unchecked_cast", [value]))
            value = cast.output().setType(value.type().getElementType())
        value = graph.insertNode(graph.create("prim::GetAttr", [value])).s_("name", name).output().setType(of)
    graph.registerOutput(
        graph.insert("aten::__is__", [value, graph.insertConstant(None)]) if is_none else value
    )
    return torch._C._create_function_from_graph("attribute", graph)(module)
