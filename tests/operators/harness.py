"""Takes cases through mutation removal, decomposition and TensorRT, with no verification in the way."""

import itertools
import warnings
from dataclasses import dataclass

import sympy
import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves, tree_map

from porosx import ir
from porosx.engines.tensorrt.engine import TensorRTEngine
from porosx.errors import EngineError, summary
from porosx.options import PorosOptions
from porosx.passes.decompose import decompose
from porosx.passes.fold_constants import fold_constants
from porosx.passes.manager import PassContext
from porosx.passes.remove_dead_code import remove_dead_code
from porosx.passes.remove_mutation import remove_mutation
from tests.operators.cases import DTYPES, Case, Row, calls_of, cases_of, dynamic_variants
from tests.support.graphs import graph_of

PACK = 32
"""Cases in one engine. Building and loading an engine costs far more than a layer does."""
WRITTEN = 100
"""Enough for all of a row's written samples, each of which is there for a reason."""

TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
TF32_TOLERANCE = 4e-3
"""TensorRT multiplies float32 matrices in TF32, which has the 10-bit fraction of float16."""
TF32_OPS = ("conv", "mm", "mv", "matmul", "linear", "einsum", "dot", "attention", "lstm", "gru", "rnn")


@dataclass(frozen=True)
class Budget:
    """How many samples of a row to take."""

    main: int
    """In its first type."""
    other: int
    """In each other type."""
    dynamic: int
    types: int = len(DTYPES)
    """How many types, of those that have samples."""


@dataclass(eq=False)
class Trial:
    case: Case
    graph: fx.GraphModule | None = None
    ops: tuple = ()
    """The ATen ops of the case as it was traced."""
    outcome: str = "unfinished"
    """Then declined, failed, wrong, built (where there is no GPU) or matched."""
    detail: str = ""

    def end(self, outcome, detail=""):
        self.outcome, self.detail = outcome, detail


def engine_for(device) -> TensorRTEngine:
    return TensorRTEngine(PorosOptions(cache_dir=None), torch.device(device))


def trials_of(row: Row, device, budget: Budget) -> list[Trial]:
    """The row's cases, traced. A case that calls no op, such as `x.to(x.dtype)`, is none."""
    # Where only some types are taken, the rows take turns.
    turn = len(row.name) % (len(DTYPES) - 1) + 1
    trials, types = [], 0
    for dtype in (dtype for dtype in (DTYPES[0], *DTYPES[turn:], *DTYPES[1:turn]) if dtype in row.dtypes):
        count, dynamic = (budget.other, budget.dynamic // 2) if trials else (budget.main, budget.dynamic)
        if row.written and (not trials or budget.types == len(DTYPES)):
            count = WRITTEN
            dynamic = WRITTEN if not trials and budget.types == len(DTYPES) else dynamic
        calls = calls_of(row, dtype, device)
        static = list(
            itertools.islice(filter(None, map(_trace, cases_of(row, calls, dtype, device, count))), count)
        )
        cases = itertools.islice(cases_of(row, calls, dtype, device, dynamic), 4 * dynamic)
        trials += [*static, *itertools.islice(filter(None, map(_trace_dynamic, cases)), dynamic)]
        if (types := types + bool(static)) == budget.types:
            break
    return trials


def _trace(case: Case) -> Trial | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            graph = graph_of(case.function, *case.inputs, constants=case.constants, ranges=case.ranges)
    except Exception as error:
        return Trial(case, outcome="declined", detail=f"torch cannot trace it: {summary(error, 80)}")
    _mend_lstm_states(graph)
    ops = tuple(dict.fromkeys(ir.op_name(node) for node in _tensor_ops(graph)))
    return Trial(case, graph, ops) if ops else None


def _mend_lstm_states(graph):
    """On a GPU, torch's fake LSTM gives its final states one dimension too many. Capture does not use it."""
    for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.lstm.input):
        with ir.fake_mode(graph):
            node.meta["val"] = (node.meta["val"][0], *map(torch.empty_like, ir.value(node.args[1])))
        for user in node.users:
            user.meta["val"] = node.meta["val"][user.args[1]]


def _trace_dynamic(case: Case) -> Trial | None:
    """The first variant whose graph holds at the larger size too, as one from capture would."""
    for variant in itertools.islice(dynamic_variants(case), 2):
        trial = _trace(variant)
        if trial is None or trial.graph is None:
            continue
        shapes = ir.fake_mode(trial.graph).shape_env
        larger = {
            size.node._expr: sympy.Integer(other.shape[axis])
            for node, other in zip(ir.placeholders(trial.graph), variant.other_inputs, strict=True)
            for axis, size in enumerate(node.meta["val"].shape)
            if isinstance(size, torch.SymInt)
        }
        dynamic = not all(ir.is_static(node.meta["val"]) for node in ir.placeholders(trial.graph))
        # Not knowing the range, `graph_of` may give a slice a size of its own, which capture does not.
        sized = shapes.var_to_range.keys() <= larger.keys()
        if dynamic and sized and all(guard.expr.xreplace(larger) == sympy.true for guard in shapes.guards):
            return trial
    return None


def _tensor_ops(graph):
    return [node for node in ir.calls(graph) if isinstance(node.target, ir.OpOverload) and ir.tensors(node)]


def lower(trial: Trial, engine: TensorRTEngine) -> None:
    """Runs the passes, and checks in PyTorch that the graph still gives eager's answer."""
    graph = trial.graph
    context = PassContext(engine.options, engine.device, engine.name, engine.supports)
    try:
        # Literals, as in `x[0] = 1`, are made on the host. Other constants are left for the converters.
        literals = [fold_constants] if "aten::lift_fresh_copy" in trial.ops else []
        for step in (remove_mutation, *literals, remove_dead_code, decompose):
            step(graph, context)
        for node in _tensor_ops(graph):
            if reason := engine.supports(node):
                return trial.end("declined", f"{node.target}: {reason}")
        for inputs in _calls(trial.case):
            dense = [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs]
            with warnings.catch_warnings(action="ignore"):
                if mismatch := _mismatch(trial, inputs, ir.execute(graph, dense)):
                    return trial.end("wrong", f"after the passes, in PyTorch: {mismatch}")
    except Exception as error:
        trial.end("failed", f"in the passes: {error!r:.300}")


def _calls(case: Case):
    return [case.inputs] if case.other_inputs is None else [case.inputs, case.other_inputs]


def run_all(trials: list[Trial], engine: TensorRTEngine) -> None:
    """Builds the unfinished trials, many to an engine, and runs them if there is a GPU."""
    for dynamic in (False, True):
        waiting = [t for t in trials if t.outcome == "unfinished" and bool(t.case.ranges) == dynamic]
        for start in range(0, len(waiting), PACK):
            _run(waiting[start : start + PACK], engine)


def _run(trials: list[Trial], engine: TensorRTEngine) -> None:
    pack = _Pack(trials)
    try:
        plan = engine.build(pack.graph)
        if engine.device.type != "cuda":
            for trial in trials:
                trial.end("built")
            return
        session = engine.load(plan).session()
        results = [pack.run(session, call) for call in range(len(_calls(trials[0].case)))]
        torch.cuda.synchronize()
    except EngineError as error:
        if len(trials) == 1:
            return trials[0].end("failed", " ".join(str(error).split())[:400])
        _run(trials[: len(trials) // 2], engine)
        _run(trials[len(trials) // 2 :], engine)
        return
    for index, trial in enumerate(trials):
        calls = zip(_calls(trial.case), results, strict=True)
        mismatch = next(filter(None, (_mismatch(trial, inputs, got[index]) for inputs, got in calls)), None)
        trial.end(*(("wrong", mismatch) if mismatch else ("matched",)))


class _Pack:
    """Several trials side by side in one segment."""

    def __init__(self, trials):
        self.trials = trials
        self.graph = fx.GraphModule({}, fx.Graph())
        self.copies, self.sources = {}, []
        graph = self.graph.graph
        for trial in trials:
            for index, node in enumerate(ir.placeholders(trial.graph)):
                if node.users:
                    self.copies[node] = graph.placeholder(f"input_{len(self.sources)}")
                    self.sources.append((trial.case, index))
        for node in (node for trial in trials for node in trial.graph.graph.nodes):
            if node.op == "get_attr":
                name = f"constant_{len(self.copies)}"
                self.graph.register_buffer(name, ir.attribute(node))
                self.copies[node] = graph.get_attr(name)
            elif node.op == "call_function":
                self.copies[node] = graph.node_copy(node, self.copies.__getitem__)
        for node, copy in self.copies.items():
            copy.meta = dict(node.meta)
        _separate_symbols([trial for trial in trials if trial.case.ranges], self.copies)
        results = (node for trial in trials for node in ir.outputs(trial.graph))
        self.outputs = list(dict.fromkeys(node for node in results if node.op == "call_function"))
        graph.output(tuple(self.copies[node] for node in self.outputs))

    def run(self, session, call):
        """The outputs of each trial, on its first or second set of inputs."""
        got = session([_calls(case)[call][index] for case, index in self.sources])
        values = dict(zip(self.outputs, got, strict=True))
        for trial in self.trials:
            values.update(zip(ir.placeholders(trial.graph), _calls(trial.case)[call], strict=True))
        return [[values[node] for node in ir.outputs(trial.graph)] for trial in self.trials]


def _separate_symbols(trials, copies):
    """Each trial was traced apart and names its sizes like the others, and equal names mean equal sizes."""
    mode, sizes = FakeTensorMode(shape_env=ShapeEnv()), {}

    def renamed(value):
        if isinstance(value, torch.Tensor):
            with mode:
                shape = [renamed(size) for size in value.shape]
                return torch.empty_strided(shape, [0] * value.ndim, dtype=value.dtype, device=value.device)
        if not isinstance(value, torch.SymInt):
            return value
        if value.node.expr.is_number:
            return int(value)
        key = id(value.node.shape_env), value.node.expr
        if key not in sizes:
            sizes[key] = mode.shape_env.create_unbacked_symint()
            torch._check(sizes[key] >= 0)
        return sizes[key]

    for node in (node for trial in trials for node in trial.graph.graph.nodes if node in copies):
        copies[node].meta["val"] = tree_map(renamed, node.meta["val"])


def _mismatch(trial: Trial, inputs, outputs) -> str | None:
    case = trial.case
    names = [ir.op_name(node) for node in _tensor_ops(trial.graph)]
    floor = TF32_TOLERANCE if any(part in name for name in names for part in TF32_OPS) else 0.0

    def canonical(values):
        values = tree_leaves(case.row.canonical(case.call, inputs, values)) if case.row.canonical else values
        return [value.cpu() for value in values]

    try:
        got, expected = canonical(outputs), canonical(case.eager(inputs))
    except (RuntimeError, IndexError) as error:
        return f"the outputs make no sense: {summary(error, 100)}"
    if [(t.shape, t.dtype) for t in got] != [(t.shape, t.dtype) for t in expected]:
        return f"{[(t.shape, t.dtype) for t in got]}, not {[(t.shape, t.dtype) for t in expected]}"
    for index, (actual, wanted) in enumerate(zip(got, expected, strict=True)):
        wrong = _differs(actual, wanted, floor)
        if wrong.any() and case.dtype == wanted.dtype == torch.float16:
            # Eager rounds between the steps of a composite op, and an engine that does not is no worse.
            wrong &= _differs(actual, canonical(case.eager(inputs, torch.float32))[index].half(), floor)
        if wrong.any():
            place = f"{int(wrong.sum())} of {wrong.numel()} differ, first at {wrong.nonzero()[0].tolist()}"
            return f"output {index}: {place}: {actual[wrong][:3].tolist()}, not {wanted[wrong][:3].tolist()}"
    return None


def _differs(actual, wanted, floor):
    """Elementwise. Integers, infinities and NaNs must be equal; a float may be off by a few roundings."""
    if not wanted.is_floating_point():
        return actual != wanted
    tolerance = max(TOLERANCE[wanted.dtype], floor)
    actual, wanted = actual.double(), wanted.double()
    finite = wanted[wanted.isfinite() & (wanted != 0)].abs()
    # Where terms cancel, the error is relative to the terms, which are about as large as the other results.
    scale = max(float(finite.median()) if finite.numel() else 0.0, 0.1)
    return ~torch.isclose(actual, wanted, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
