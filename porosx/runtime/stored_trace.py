"""A captured graph without the model's weights, so that the passes can run on it again with others."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import fx

from porosx import ir
from porosx.ir import serialization
from porosx.ir.aliasing import storage
from porosx.ir.fake_evaluator import PACKED
from porosx.ir.weights import first_names, view_of
from porosx.report.paths import shorten_in_text, shortened


@dataclass(frozen=True)
class StoredTrace:
    text: str
    """JSON: the nodes, and what capture has noted on each."""
    tensors: tuple[str | torch.Tensor, ...]
    """The name of each of the model's weights and state. Any other constant is here itself, on the host."""
    pinned: tuple[str, ...]
    """The weights whose values the graph has built in, as when `forward` branches on one."""
    device: str

    @staticmethod
    def of(
        graph: fx.GraphModule, named: Mapping[str, torch.Tensor], device: torch.device
    ) -> StoredTrace | None:
        """None if the graph has no JSON form, or has weights or state that its names do not tell apart."""
        if PACKED in graph.meta.get("read", ()):
            return None
        table, names = serialization.TensorTable(), first_names(named)
        origins = dict.fromkeys(map(ir.origin, graph.graph.nodes))
        numbers = {origin: number for number, origin in enumerate(origins)}
        try:
            text = json.dumps(
                {
                    "nodes": serialization.encode(graph, table),
                    "origins": [one and [one.op, one.module, shortened(one.source)] for one in origins],
                    "notes": [
                        [numbers[ir.origin(n)], shorten_in_text(n.meta.get("keep") or "")]
                        for n in graph.graph.nodes
                    ],
                },
                separators=(",", ":"),
            )
        except TypeError:
            return None
        state = set(map(view_of, ir.state(graph)))
        if not state <= names.keys() or len({view[0] for view in state}) < len(state):
            return None
        tensors = tuple(names.get(view_of(tensor)) or tensor.cpu() for tensor in table.tensors)
        others = (tensor for tensor in table.tensors if view_of(tensor) not in names)
        built_in = {*graph.meta.get("read", ()), *map(storage, others)}
        pinned = tuple(name for name, tensor in named.items() if storage(tensor) in built_in)
        return StoredTrace(text, tensors, pinned, device.type)

    @property
    def names(self) -> list[str]:
        return [one for one in self.tensors if isinstance(one, str)]

    def constants(self, named: Mapping[str, torch.Tensor], device: torch.device) -> list[torch.Tensor]:
        """The `ir.constants` of `graph`, for one with no state."""
        tensors = [named[one].detach() if isinstance(one, str) else one for one in self.tensors]
        entries = (entry for entry in json.loads(self.text)["nodes"] if "tensor" in entry)
        return [
            tensors[one["tensor"]].to(self._place(device, torch.device(one["device"]))) for one in entries
        ]

    def _place(self, device: torch.device, saved: torch.device) -> torch.device:
        return device if saved.type == self.device else saved

    def graph(self, named: Mapping[str, torch.Tensor], device: torch.device) -> fx.GraphModule:
        """As it was captured, with these weights."""
        data = json.loads(self.text)
        tensors = [named[one] if isinstance(one, str) else one for one in self.tensors]
        for entry in data["nodes"]:
            if "tensor" in entry and not entry["state"]:
                tensors[entry["tensor"]] = tensors[entry["tensor"]].detach()
        graph = serialization.decode(
            data["nodes"], tensors, functools.partial(self._place, device), lazy=True
        )
        origins = [one and ir.Origin(*one) for one in data["origins"]]
        for node, (origin, keep) in zip(graph.graph.nodes, data["notes"], strict=True):
            node.meta.update({key: one for key, one in (("origin", origins[origin]), ("keep", keep)) if one})
            if node.op == "get_attr":  # With its strides.
                node.meta["val"] = graph.meta["fakes"].constant(ir.attribute(node))
        serialization.infer_values(graph)
        return graph
