"""A private copy of a model, on any device, including the parts that `copy.deepcopy` refuses."""

from __future__ import annotations

import contextlib
import copy
import io
import itertools
import types
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import fx, nn

from porosx.capture.objects import ORIGIN, cell_value, global_names, reachable, references
from porosx.capture.state import is_dense
from porosx.ir.aliasing import storage
from porosx.utils.compat import data_address


class Move:
    """Takes what is on `home` to `target`. Without a target nothing moves; without a home everything does."""

    def __init__(self, home: torch.device | None, target: torch.device | None) -> None:
        self.home, self.target = home, None if target == home else target
        self._storages: dict[int, torch.UntypedStorage] = {}

    def device(self, device: torch.device) -> torch.device:
        at_home = self.home is None or device.type == self.home.type
        return self.target if self.target is not None and at_home else device

    def reuse(self, tensor: torch.Tensor, copy: torch.Tensor) -> None:
        """Have a dense tensor's copy lie in the memory of `copy`, such as another move has made."""
        self._storages[storage(tensor)] = copy.untyped_storage()

    def copy_memory(self, tensor: torch.Tensor, device: torch.device) -> torch.UntypedStorage:
        """Where a dense tensor's copy lies: on `device`, unless its memory has been copied before."""
        if (key := storage(tensor)) not in self._storages:
            whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
            self._storages[key] = whole.to(device, copy=True).untyped_storage()
        return self._storages[key]

    def tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy with no gradient. Tensors that share memory have copies that do."""
        device = self.device(tensor.device)
        if not is_dense(tensor):
            copied = tensor.detach().to(device, copy=True)
        else:
            memory = self.copy_memory(tensor, device)
            copied = torch.empty(0, dtype=tensor.dtype, device=memory.device)
            copied.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
        if isinstance(tensor, nn.Parameter):
            copied = nn.Parameter(copied, requires_grad=False)
        if is_dense(tensor):
            vars(copied).update(vars(tensor))
        return copied


def private_copy(model: Any, move: Move, memo: dict[int, Any] | None = None) -> Any:
    """A deep copy. What cannot be copied, such as a lock, an open file or its owner, is shared.

    `memo` receives the copy of each object, by the original's id.
    """
    found = [one for _, one in _owned(model)]
    memo = {} if memo is None else memo
    for one in found:
        if isinstance(one, torch.jit.ScriptModule):
            memo[id(one)] = _copy_script(one, move)
        elif _is_compiled(one) and (original := one._uncompiled()) is not None:
            memo[id(one)] = private_copy(original, move)  # Its ops can be captured.
        elif isinstance(one, torch.Tensor):
            memo[id(one)] = move.tensor(one)
        elif isinstance(one, torch.device):
            memo[id(one)] = move.device(one)
        elif not isinstance(one, nn.Module | dict | list | tuple | set) and not _can_copy(one):
            memo[id(one)] = one
    memo.update(_array_views(found, move))
    modules = {id(one) for one in found if isinstance(one, nn.Module)}
    # `deepcopy` shares functions, so `lambda x: x * self.scale` would go on using the user's model.
    functions = (one for one in found if isinstance(one, types.FunctionType))
    closures = [one for one in functions if any(_is_part(held, modules) for held in _outer_values(one))]
    for function in closures:
        memo[id(function)] = _unbound_copy(function, modules)
    copied = copy.deepcopy(model, memo)
    for function in closures:
        _rebind(memo[id(function)], modules, memo)
    for one in found:
        if isinstance(one, fx.GraphModule) and id(one) in memo:
            _complete_graph_module(memo[id(one)], one, memo, move)
        elif isinstance(one, nn.RNNBase) and id(one) in memo:
            memo[id(one)]._init_flat_weights()
            memo[id(one)].flatten_parameters = _already_flat
    return copied


def _array_views(found: list[Any], move: Move) -> Iterator[tuple[int, np.ndarray]]:
    """By id, a copy of each array that views a tensor's memory, which views the copy of that."""
    arrays = [one for one in found if type(one) is np.ndarray and one.size]
    tensors = [
        one for one in found if arrays and isinstance(one, torch.Tensor) and is_dense(one) and one.is_cpu
    ]
    for array, tensor in itertools.product(arrays, tensors):
        offset = array.ctypes.data - data_address(tensor)
        if 0 <= offset < tensor.untyped_storage().nbytes() and move.device(tensor.device) == tensor.device:
            memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(
                move.copy_memory(tensor, tensor.device)
            )
            with contextlib.suppress(ValueError):  # It is the tensor that views a part of the array.
                yield id(array), np.ndarray(array.shape, array.dtype, memory.numpy(), offset, array.strides)


def _is_compiled(one: Any) -> bool:
    return hasattr(type(one), "_uncompiled")


def _already_flat() -> None:
    """Many models flatten a recurrent layer on each call, which on a GPU looks like writing its weights."""


def retarget_script(module: torch.jit.ScriptModule, move: Move) -> None:
    """Change the devices that a module's code names. Its code must be its own, as after `torch.jit.load`."""
    parts: list[Any] = [part._c for part in module.modules()]
    for part in parts:
        for method in part._method_names():
            for node in part._get_method(method).graph.findAllNodes("prim::Constant"):
                if node.output().type().kind() != "DeviceObjType":
                    continue
                # With no home to go by, `x.to("cpu")` may well mean what it says.
                explicit = any(use.user.kind() == "aten::to" for use in node.output().uses())
                if move.home is not None or not explicit:
                    node.s_("value", str(move.device(torch.device(node.s("value")))))


def _owned(model: Any) -> Iterator[tuple[str, Any]]:
    """What a copy must reproduce. A scripted or compiled module is copied whole, without its parts."""
    wholes: list[str] = []
    for path, one in reachable(model, shared=False):
        if not path.startswith(tuple(wholes)):
            yield path, one
            # `reachable` skips these, but a device must move and a Python module cannot be copied.
            inside = (ref.value for ref in references(one, shared=False))
            yield from ((path, part) for part in inside if isinstance(part, torch.device | types.ModuleType))
            if isinstance(one, torch.jit.ScriptModule) or _is_compiled(one):
                wholes.append(path + ".")


def _can_copy(one: Any) -> bool:
    """Whether `deepcopy` takes it, given copies of whatever `reachable` finds inside."""
    if isinstance(one, fx.Graph | fx.Node):
        return True
    if hasattr(type(one), "__del__"):  # The end of a copy would release what the original still uses.
        return False
    inside = [ref.value for ref in references(one, shared=False)]
    inside += [value for part in inside if isinstance(part, dict) for value in part.values()]
    try:
        copy.deepcopy(one, {id(value): value for value in inside})
    except Exception:
        return False
    return True


def _copy_script(module: torch.jit.ScriptModule, move: Move) -> torch.jit.ScriptModule:
    if move.target is None:
        copied = copy.deepcopy(module)
        _share_alike(copied, module, move)
    else:  # Only a round trip gives it code of its own, and moves the tensors inside that code.
        copied = torch.jit.load(io.BytesIO(module.save_to_buffer()), map_location=move.target)
        retarget_script(copied, move)
    for _, one in reachable(copied, shared=False):
        if isinstance(one, torch.Tensor) and one.requires_grad:
            one.detach_()
    return copied


def _share_alike(copied: torch.jit.ScriptModule, module: torch.jit.ScriptModule, move: Move) -> None:
    """TorchScript's `deepcopy` gives each view memory of its own."""
    old, new = (
        {
            path: one
            for path, one in reachable(root, shared=False)
            if isinstance(one, torch.Tensor) and is_dense(one)
        }
        for root in (module, copied)
    )
    views = Counter(map(storage, old.values()))
    for path in old.keys() & new.keys():
        if views[storage(old[path])] > 1:
            new[path].data = move.tensor(old[path])


def _outer_values(function: types.FunctionType) -> list[Any]:
    named = [function.__globals__.get(name) for name in global_names(function.__code__)]
    return [*map(cell_value, function.__closure__ or ()), *(function.__defaults__ or ()), *named]


def _is_part(value: Any, modules: set[int]) -> bool:
    return id(value.__self__ if isinstance(value, types.MethodType) else value) in modules


def _unbound_copy(function: types.FunctionType, modules: set[int]) -> types.FunctionType:
    """The same function, with cells and globals of its own wherever those hold part of the model."""
    space = function.__globals__
    if parts := {name for name in global_names(function.__code__) if _is_part(space.get(name), modules)}:
        space = {ORIGIN: (space, parts), **space}
    cells = tuple(
        types.CellType(cell_value(cell)) if _is_part(cell_value(cell), modules) else cell
        for cell in function.__closure__ or ()
    )
    copied = types.FunctionType(function.__code__, space, function.__name__, function.__defaults__, cells)
    copied.__kwdefaults__, copied.__annotations__ = function.__kwdefaults__, function.__annotations__
    vars(copied).update(vars(function))
    return copied


def _rebind(function: types.FunctionType, modules: set[int], memo: dict[int, Any]) -> None:
    """Point an `_unbound_copy` at the copy of the model."""
    for ref in references(function, shared=True):
        if ref.assign and _is_part(ref.value, modules):
            ref.assign(copy.deepcopy(ref.value, memo))
    if function.__defaults__:
        function.__defaults__ = tuple(
            copy.deepcopy(one, memo) if _is_part(one, modules) else one for one in function.__defaults__
        )


def outer_modules(function: Any) -> list[nn.Module]:
    """The modules that a function or method names without being passed them."""
    if isinstance(function, types.FunctionType):
        held = _outer_values(function)
    else:
        held = [one for _, one in reachable(function, shared=False)]
    owners = (one.__self__ if isinstance(one, types.MethodType) else one for one in held)
    found = list(dict.fromkeys(one for one in owners if isinstance(one, nn.Module)))
    inner = {part for module in found for part in module.modules() if part is not module}
    return [module for module in found if module not in inner]


def _complete_graph_module(copied: fx.GraphModule, original: fx.GraphModule, memo: Any, move: Move) -> None:
    """A GraphModule's own `__deepcopy__` drops its hooks and attributes, and knows nothing of devices."""
    for name in vars(original).keys() - vars(copied).keys():
        vars(copied)[name] = copy.deepcopy(vars(original)[name], memo)
    for name in vars(original):
        if name.startswith("_forward_"):
            vars(copied)[name] = copy.deepcopy(vars(original)[name], memo)
    retarget_graph(copied, move)


def retarget_graph(module: fx.GraphModule, move: Move) -> None:
    """Change the devices that a graph names."""
    if move.target is None:
        return
    for node in module.graph.nodes:
        node.args, node.kwargs = fx.node.map_aggregate(
            (node.args, node.kwargs), lambda arg: move.device(arg) if isinstance(arg, torch.device) else arg
        )
    module.recompile()
