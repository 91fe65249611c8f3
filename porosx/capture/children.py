"""The last capture route: the parent module stays in Python, and its submodules are captured one by one."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn

from porosx import ir
from porosx.calls.assumptions import Assumptions, AutogradReads
from porosx.calls.signature import Call, Examples, Signature
from porosx.calls.structure import walk
from porosx.capture.adapters import parameters_of, split_at_control_flow
from porosx.capture.effects import Effects, describe, find_effects, lasting_changes
from porosx.capture.exporting import capture_export
from porosx.capture.handlers import may_catch
from porosx.capture.location import Locator
from porosx.capture.objects import reachable
from porosx.capture.python_shell import (
    Attributes,
    Child,
    PythonShell,
    in_plain_inference,
    make_divertible,
    run_diverted,
)
from porosx.capture.scripting import capture_scripted, script
from porosx.capture.source import Source
from porosx.capture.torchscript.capture import capture_script
from porosx.errors import CaptureError, summary
from porosx.ir.aliasing import storage
from porosx.ir.captured import Capture, ShellOp
from porosx.options import PorosOptions
from porosx.process import force_eager, with_tensors
from porosx.utils.compat import TorchDispatchMode, disable_current_modes

_SIGNATURES_FOR_ONE_CHILD = 8


def capture_children(
    source: Source, groups: Sequence[Examples], effects: Effects, options: PorosOptions
) -> Capture:
    """Raises `CaptureError` if no child can be captured."""
    for module in list(source.module.modules()):
        if isinstance(module, fx.GraphModule):
            split_at_control_flow(module)
    search = _ChildSearch(source, groups, effects, options)
    search.descend(source.module, source.module, groups)
    if not search.captured:
        reasons = [f"{path}: {why}" for path, why in search.reasons.items() if path]
        raise CaptureError(
            f"no child can be captured ({'; '.join(reasons[:3])})" if reasons else "it calls no child module"
        )
    regions = [region for capture in search.captured.values() for region in capture.regions]
    notes = [f"{path} stays in Python: {why}" for path, why in search.reasons.items() if path]
    notes += [
        f"{search.paths[child]}: {note}" for child, one in search.captured.items() for note in one.notes
    ]
    ops, autograd = search.shell_ops(), search.autograd_reads()
    for child in search.captured:  # One may be inside another, which must not see that as a change.
        make_divertible(child)
    children = [
        Child(child, one, search.caches[child], source.reads) for child, one in search.captured.items()
    ]
    shell = PythonShell(source.module, children, ops)
    return Capture("children", regions, source.module, shell, notes, autograd)


class _ChildSearch:
    def __init__(
        self, source: Source, groups: Sequence[Examples], effects: Effects, options: PorosOptions
    ) -> None:
        self.source, self.effects, self.options = source, effects, options
        self.calls = [call for group in groups for call in group.calls]
        self.paths = {module: path for path, module in source.module.named_modules()}
        self.captured: dict[nn.Module, Capture] = {}
        self.caches: dict[nn.Module, set[tuple[int, str]]] = {}
        self.reasons = {"": effects.python or "it can be neither exported nor scripted"}

    def descend(self, parent: nn.Module, caller: nn.Module, groups: Sequence[Examples]) -> None:
        """Capture what is below `parent`. `groups` are calls to `caller`, which is it or a module above."""
        for child, examples in _child_examples(self.source, parent, caller, groups).items():
            if child in self.captured or self.paths[child] in self.reasons:
                continue
            try:
                capture = self._capture(child, examples)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # Whatever is wrong with one child, its siblings can be captured.
                why = str(error) if isinstance(error, CaptureError) else summary(error)
                self.reasons[self.paths[child]] = why
                if isinstance(child, torch.jit.ScriptModule):
                    continue
                if _passed_object(examples):
                    # The call cannot be repeated: it may have changed the object, as attention does a cache.
                    self.descend(child, caller, groups)
                else:
                    self.descend(child, child, examples)
            else:
                if capture.shell is not None or _computes(capture):
                    self.captured[child] = capture
                    with self.source.preserved(child), torch.no_grad():
                        attributes = Attributes(child)
                        examples[-1].calls[-1].clone().run(child)
                        self.caches[child] = attributes.assigned()

    def _capture(self, child: nn.Module, groups: list[Examples]) -> Capture:
        source, path = self.source, self.paths[child]
        if kind := _passed_object(groups):
            raise CaptureError(f"it is passed a {kind}")
        if isinstance(child, torch.jit.ScriptModule):
            with source.preserved(child):
                return _within(path, capture_script(child, groups, self.options, "torchscript"))
        if self.effects.python and (changed := self._changed_by_parent(child)):
            raise CaptureError(describe([one.replace("self", path, 1) for one in changed]))
        try:
            effects = find_effects(source, child, [group.calls[-1] for group in groups])
        except Exception as error:
            raise CaptureError(f"it cannot run apart from its parent: {summary(error)}") from error
        # What the parent or a sibling writes is state too, although this child may only read it.
        shared = set(map(storage, self.effects.written))
        held = [one for _, one in reachable(child, shared=True) if isinstance(one, torch.Tensor)]
        state = [tensor for tensor in held if storage(tensor) in shared]
        try:
            return capture_export(source, child, groups, effects, "export", path, state)
        except CaptureError as error:
            if effects.python or len(set(map(storage, state))) > len(set(map(storage, effects.written))):
                raise
            try:
                scripted: Any = script(child)
                if scripted.inlined_graph.findAllNodes("prim::SetAttr"):  # The parent would not see that.
                    raise CaptureError("it assigns an attribute")
                return _within(path, capture_scripted(source, child, scripted, groups, effects, self.options))
            except CaptureError:
                raise error from None

    def _changed_by_parent(self, child: nn.Module) -> list[str]:
        with torch.no_grad():
            return lasting_changes(self.source, self.source.module, child, self.calls[-1])

    def autograd_reads(self) -> AutogradReads:
        reads = self.source.reads.about_call()
        found = [(reads.grad_mode, reads.requires_grad), *(one.autograd for one in self.captured.values())]
        return AutogradReads(*map(any, zip(*found, strict=True)))

    def shell_ops(self) -> list[ShellOp]:
        """The ops that the examples run outside the captured children. It guards those called in a `try`."""
        starts, count, ops = {}, 0, []
        for child, capture in self.captured.items():
            starts[child] = count
            inner = capture.shell.ops if capture.shell else []
            ops += [dataclasses.replace(op, before=op.before + count) for op in inner]
            count += len(capture.regions)
        watcher = _OpWatcher(self.source.module, self.reasons)

        def skip(child: nn.Module, plain: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            watcher.before = starts[child] + len(self.captured[child].regions)
            if may_catch(sys._getframe(), _run_watching.__code__):
                _guard_views(self.captured[child])
            with disable_current_modes():
                return plain(*args, **kwargs)

        for call in self.calls:
            watcher.before, given = 0, call.clone()
            # In inference mode ops arrive as the model names them, such as `linear`, not `addmm`.
            with (
                self.source.preserved(),
                torch.inference_mode(),
                force_eager(),  # Dynamo would give up for good on what it met.
                contextlib.suppress(RuntimeError),  # If it cannot run so, its ops are listed up to there.
            ):
                _run_watching(self.source.module, given, list(self.captured), skip, watcher)
        found = list(watcher.ops.values()) or [ShellOp("prim::PythonOp", watcher.reason(""))]
        return sorted([*found, *ops], key=lambda op: op.before)


class _OpWatcher(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, root: nn.Module, reasons: dict[str, str]) -> None:
        super().__init__()
        self.ops: dict[tuple[str, str, str], ShellOp] = {}
        self.before = 0
        self._locator, self._reasons = Locator(root), reasons

    def reason(self, path: str) -> str:
        while path not in self._reasons:
            path = path.rpartition(".")[0]
        return f"{path or 'the model'} runs in Python: {self._reasons[path]}"

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = (
            ir.out_of_place(op._schema.name)
            if isinstance(op, ir.OpOverload)
            else f"higher_order::{op.name()}"
        )
        path, line = self._locator.here()
        self.ops.setdefault((name, path, line), ShellOp(name, self.reason(path), path, line, self.before))
        return op(*with_tensors(op, args), **(kwargs or {}))


def _run_watching(
    parent: nn.Module, call: Call, children: Sequence[nn.Module], watch: Callable[..., Any], mode: Any
) -> None:
    """Run `parent` with `watch(child, plain, args, kwargs)` in place of each outermost call to a child."""
    tables = [dict(vars(child)) for child in children]
    try:
        for child in children:
            make_divertible(child)
        with mode:
            diversions = {child: functools.partial(watch, child) for child in children}
            run_diverted(parent, diversions, *call.args, **call.kwargs)
    finally:
        for child, table in zip(children, tables, strict=True):
            vars(child).clear()
            vars(child).update(table)


def _guard_views(capture: Capture) -> None:
    """`view` fails on other strides in eager, and never in a graph."""
    for trace in (trace for region in capture.regions for trace in region.traces):
        if any(ir.op_name(node) in ("aten::view", "aten::view_as") for node in ir.calls(trace.graph)):
            every = tuple(range(len(trace.signature.tensors)))
            trace.signature = trace.signature.assuming(Assumptions(strides=every))


def _passed_object(groups: Sequence[Examples]) -> str | None:
    """The class of an argument that is neither a tensor, a plain value nor a container."""
    parts = (part for group in groups for _, part in walk(group.signature.structure))
    return next((type(part[1].value).__name__ for part in parts if part[0] == "opaque"), None)


def _child_examples(
    source: Source, parent: nn.Module, caller: nn.Module, groups: Sequence[Examples]
) -> dict[nn.Module, list[Examples]]:
    """The calls that the parent's own code makes to modules below it, in the order first met."""
    children = [module for module in parent.modules() if module is not parent and _has_forward(module)]
    found: dict[nn.Module, list[Examples]] = {}
    for group in groups:
        log = _CallLog(dynamic=bool(group.signature.symbols))
        for call in group.calls:
            log.next_example()
            with source.preserved(caller):
                _run_watching(caller, call.clone(), children, log.watch, torch.no_grad())
        for (child, *_), calls in log.sites.items():
            examples = found.setdefault(child, [])
            signature = Signature.of(calls, list(parameters_of(child).parameters))
            is_new = all(signature != other.signature for other in examples)
            if is_new and len(examples) < _SIGNATURES_FOR_ONE_CHILD:
                examples.append(Examples(signature, calls))
    return found


class _CallLog:
    """Children's calls, by site. Over a range, a site is the n-th call to a child in each example."""

    def __init__(self, dynamic: bool) -> None:
        self.sites: dict[tuple[Any, ...], list[Call]] = {}
        self._dynamic = dynamic
        self._counts: Counter[Any] = Counter()

    def next_example(self) -> None:
        self._counts.clear()

    def watch(self, child: nn.Module, plain: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        call = Call(args, kwargs)
        tensors, structure = call.flatten()
        if in_plain_inference(call) and all(t.layout == torch.strided and not t.is_nested for t in tensors):
            kind = (child, structure, *((t.dtype, t.device, t.ndim) for t in tensors))
            shapes = tuple(tensor.shape for tensor in tensors)
            self._counts[kind, shapes] += 1
            if self._counts[kind, shapes] == 1:
                self._counts[kind] += 1
                calls = self.sites.setdefault((*kind, self._counts[kind] if self._dynamic else shapes), [])
                calls.append(call.clone())
        return plain(*args, **kwargs)


def _has_forward(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return bool(module._c._has_method("forward"))
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


def _computes(capture: Capture) -> bool:
    """False where every result is a view, which costs nothing and which the parent may write through."""
    for trace in capture.regions[0].traces:
        given = {
            storage(t)
            for node in trace.graph.graph.nodes
            if node.op in ("placeholder", "get_attr")
            for t in ir.tensors(node)
        }
        results = [t for node in trace.graph.graph.output_node().all_input_nodes for t in ir.tensors(node)]
        if all(storage(tensor) in given for tensor in results):
            return False
    return True


def _within(path: str, capture: Capture) -> Capture:
    """A child's TorchScript capture, with its names and module paths seen from the root."""

    def full(inner: str) -> str:
        return f"{path}.{inner}" if inner else path

    for region in capture.regions:
        region.name = f"{path} {region.name}" if capture.shell else path
        origins = functools.cache(lambda origin: dataclasses.replace(origin, module=full(origin.module)))
        for node in (node for trace in region.traces for node in ir.calls(trace.graph) if ir.origin(node)):
            node.meta["origin"] = origins(ir.origin(node))
    if capture.shell is not None:
        capture.shell.ops = [dataclasses.replace(op, module=full(op.module)) for op in capture.shell.ops]
    return capture
