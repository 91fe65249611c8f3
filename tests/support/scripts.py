"""Capturing a ScriptModule, and running the capture without the rest of the compiler."""

import collections
import copy
import io

import torch

from porosx import PorosOptions, ir
from porosx.calls.signature import Call, Examples, Signature
from porosx.calls.structure import flatten, unflatten
from porosx.capture.torchscript.capture import capture_script


def reloaded(module):
    buffer = io.BytesIO()
    torch.jit.save(module, buffer)
    return torch.jit.load(io.BytesIO(buffer.getvalue()))


def as_call(args):
    return Call(args if isinstance(args, tuple) else (args,), {})


class Captured:
    """A capture whose regions run their traces where a signature fits, next to an untouched twin."""

    def __init__(self, model, *examples, threshold=-1):
        self.module = model if isinstance(model, torch.jit.ScriptModule) else torch.jit.script(model.eval())
        self.twin = copy.deepcopy(self.module)
        calls = [as_call(example) for example in examples]
        groups = [Examples(Signature.of(calls), calls)]
        self.capture = capture_script(self.module, groups, PorosOptions(unconst_ops_thres=threshold))
        self.shell = self.capture.shell
        self.hits, self.misses = collections.Counter(), collections.Counter()
        runners = [self._runner(index) for index in range(len(self.capture.regions))]
        self.forward = self.shell.bind(runners) if self.shell else runners[0]

    def _runner(self, index):
        region = self.capture.regions[index]

        def run(*args):
            tensors, structure = Call(args, {}).flatten()
            for trace in region.traces:
                if trace.signature.mismatch(tensors, structure) is None:
                    self.hits[index] += 1
                    results = ir.execute(trace.graph, tensors)
                    # Like an engine, give each result memory of its own.
                    results = [one.clone() if isinstance(one, torch.Tensor) else one for one in results]
                    return unflatten(results, trace.outputs)
            self.misses[index] += 1
            return region.original(*args)

        return run

    @property
    def traces(self):
        return [trace for region in self.capture.regions for trace in region.traces]

    @property
    def signature(self):
        (trace,) = self.traces
        return trace.signature

    def ops(self):
        """How many nodes of all the graphs call each op."""
        return collections.Counter(
            ir.op_name(node) for trace in self.traces for node in ir.calls(trace.graph)
        )

    def shell_ops(self):
        return {op.name for op in self.shell.ops}

    def check(self, *calls, may_miss=False, **tolerance):
        """Each call in turn gives the twin's results, and writes to its arguments what the twin does."""
        for args in calls:
            ours, theirs = as_call(args).clone(), as_call(args).clone()
            with torch.no_grad(), torch.jit.optimized_execution(False):
                got, structure = flatten((ours.run(self.forward), ours), (torch.Tensor, int, float))
                wanted, expected = flatten((theirs.run(self.twin), theirs), (torch.Tensor, int, float))
            assert structure == expected
            torch.testing.assert_close(got, wanted, **tolerance)
        assert may_miss or not self.misses, [self.capture.regions[index].traces for index in self.misses]
        return self
