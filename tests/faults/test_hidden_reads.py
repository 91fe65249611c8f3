"""Questions that reach no tensor: of `vars`, of an error's handler, and of the type of a number."""

import collections
import contextlib
import functools
import io
import numbers

import numpy as np
import pytest
import torch
from torch import nn

import porosx
from porosx.calls.signature import Call, Signature
from tests.faults.test_questions import BATCHES, Row, Table, both, served, tagged
from tests.support.small import compiled

pytestmark = pytest.mark.filterwarnings("ignore::porosx.errors.PorosWarning")


@pytest.mark.parametrize("make", [torch.clone, lambda x: Table({0: x})], ids=["tensor", "mapping"])
@pytest.mark.parametrize(
    "read",
    [
        lambda one: vars(one).get("scale", 1),
        lambda one: sum(one.__dict__.values()) + 1,
        lambda one: len(vars(one)) + 1,
        lambda one: len({**vars(one)}) + 1,
        lambda one: ("scale" in dir(one)) + 1,
    ],
)
def test_the_attributes_of_an_argument_as_a_dict(make, read):
    x = torch.randn(4, 4)
    module, model = both(lambda m, given: m.fc(given[0]) * read(given), make(x))
    assert served(module, model, make(x), tagged(make(x), scale=3), make(x)) == (2, 1)


class Slotted(list):
    __slots__ = ("scale",)


class Pair(collections.namedtuple("Pair", "x")):
    pass


@pytest.mark.parametrize("make", [lambda x: Slotted([x]), Pair, lambda x: Row([x])])
def test_an_attribute_of_a_sequence_reaches_a_miss(make):
    module, model = both(lambda m, given: m.fc(given[0]) * getattr(given, "scale", 1), make(torch.ones(4)))
    for needs_gradients in (False, True):
        given = make(torch.randn(4, requires_grad=needs_gradients))
        given.scale = 3
        assert served(module, model, given) == (0, 1)


class Named(dict):
    def __init__(self, name, x):
        super().__init__(x=x)


@pytest.mark.parametrize("make", [lambda x: collections.defaultdict(list, x=x), lambda x: Named("a", x)])
def test_the_class_of_a_mapping_with_a_constructor_of_its_own(make):
    x = torch.randn(4, 4)
    for example in (make(x), {"x": x}):
        module, model = both(lambda m, given: m.fc(given["x"]) + (given.__class__ is dict), example)
        assert served(module, model, make(x), {"x": x}) == (1, 1)


def test_an_attribute_of_an_arguments_class():
    class Batch(dict):
        scale = 1

    given = Batch(x=torch.randn(4, 4))
    module, model = both(lambda m, given: m.fc(given["x"]) * given.scale, given)
    Batch.scale = 3
    assert served(module, model, given) == (0, 1)


def flat(x):
    return (x * 2).view(16).view(4, 4)


def in_the_caller(m, x):
    try:
        return m.fc(flat(x))
    except KeyError:
        return None
    except (ValueError, RuntimeError):
        return -x


def suppressed_by(manager):
    def function(m, x):
        with manager(RuntimeError):
            return m.fc(flat(x))
        return -x

    return function


@contextlib.contextmanager
def ignoring(kind):
    try:  # noqa: SIM105
        yield
    except kind:
        pass


class Ignoring:
    def __init__(self, kind):
        self.kind = kind

    def __enter__(self):
        pass

    def __exit__(self, kind, *_):
        return kind is self.kind


@pytest.mark.parametrize(
    "function", [in_the_caller, *map(suppressed_by, (contextlib.suppress, ignoring, Ignoring))]
)
def test_a_view_whose_failure_a_caller_catches(function):
    module, model = both(function, x := torch.randn(4, 4))
    assert served(module, model, x, x.t()) == (1, 1)


def test_a_view_whose_failure_a_parent_in_python_catches():
    class Child(nn.Module):
        def forward(self, x):
            return flat(x).sin()

    def function(m, x):
        try:
            return m.child(x) + x.numpy().ndim
        except RuntimeError:
            return -x

    model = both(lambda m, x: m.fc(x), x := torch.randn(4, 4))[1]
    model.child, model.function = Child().eval(), function
    module = compiled(model, (x,), device="CPU")
    assert served(module, model, x, x.t()) == (1, 0)


def test_a_handler_for_other_errors_costs_no_guard():
    def function(m, x):
        try:
            return m.fc((x * 2).view(4, 4))
        except (KeyError, TypeError):
            return None
        finally:
            len(x)

    with contextlib.suppress(RuntimeError):
        module, model = both(function, x := torch.randn(4, 4))
    assert served(module, model, x.t()) == (1, 0)


class Scaling(nn.Module):
    def forward(self, x, by: float):
        return x.sin() * by


class Asking(nn.Module):
    def forward(self, x, by):
        return x.sin() * by + isinstance(by, np.float32) + float(by + 1e-9 == by)


@pytest.mark.parametrize("example", [2.0, np.float32(2)], ids=repr)
@pytest.mark.parametrize(
    ("make", "hits"), [(Asking, 1), (Scaling, 3), (lambda: torch.jit.script(Scaling()), 3)]
)
def test_a_numpy_scalar_is_no_python_number(make, hits, example):
    model, x = make().eval(), torch.randn(4)
    module = compiled(model, (x, example), device="CPU", verify=False)
    for by in (2.0, np.float32(2), np.float16(2)):
        torch.testing.assert_close(module(x, by), model(x, by))
    assert module.stats.engine_calls == hits
    for load in (porosx.load, torch.jit.load):
        torch.testing.assert_close(load(io.BytesIO(module.save_to_buffer()))(x, example), model(x, example))


def test_an_old_signature_takes_a_numpy_scalar_as_it_did():
    x = torch.ones(1)
    data = Signature.of([Call((x, 2.0), {})]).to_json()
    given = Call((x, np.float32(2)), {}).flatten()
    assert "float32" in Signature.from_json(data).mismatch(*given)
    del data["assumptions"]
    assert Signature.from_json(Signature.from_json(data).to_json()).mismatch(*given) is None


@functools.singledispatch
def by_class(_):
    return 3


by_class.register(int, lambda _: 2)


def by_pattern(size):
    match size:
        case int():
            return 2
    return 3


@pytest.mark.parametrize(
    "ask",
    [
        lambda n: isinstance(n, int),
        lambda n: isinstance(n * 2, (list, int)),
        lambda n: isinstance(n, numbers.Integral),
        lambda n: isinstance(n / 2, float),
        lambda n: n.__class__ is int,
        by_class,
        by_pattern,
        lambda n: (n > 2) is True,
    ],
)
def test_a_dynamic_size_is_an_int_over_its_range(ask):
    module, model = both(lambda m, x: m.fc(x) + ask(x.shape[0]), BATCHES)
    assert served(module, model, *(torch.randn(rows, 4) for rows in (1, 3, 7, 16))) == (4, 0)
    assert "__getattribute__" not in vars(torch.SymInt)


def looked_up(size):
    try:
        return {3: 2, 7: 5}.get(size, 1)
    except TypeError:
        return -1


@pytest.mark.parametrize(
    "ask",
    [lambda n: type(n) is int, lambda n: type(n) in (int, float), lambda n: len(type(n).__name__), looked_up],
)
def test_the_type_or_the_hash_of_a_dynamic_size(ask):
    module, model = both(lambda m, x: m.fc(x) + ask(x.shape[0]), BATCHES)
    assert served(module, model, *(torch.randn(rows, 4) for rows in (1, 3, 7, 16)))[0] >= 3


def test_the_type_of_another_value_keeps_the_range():
    module, model = both(lambda m, x: m.fc(x) + (type(m.k) is int) + isinstance(int, type), BATCHES, k=3)
    assert served(module, model, torch.randn(7, 4)) == (1, 0)


@pytest.mark.parametrize("load", [porosx.load, torch.jit.load])
def test_a_saved_guard_checks_gradients_and_inference_tensors(load):
    def function(m, x):
        return m.fc(x if x.grad is None else x - x.grad) + x.is_inference()

    module, model = both(function, x := torch.randn(4, 4))
    loaded, with_gradient = load(io.BytesIO(module.save_to_buffer())), x.clone()
    with_gradient.grad = torch.ones(4, 4)
    with torch.inference_mode():
        inferred = x.clone()
    for _ in range(4):  # TorchScript optimises after two runs.
        torch.testing.assert_close(loaded(x), model(x))
        for given in (with_gradient, inferred):
            with pytest.raises((porosx.PorosError, torch.jit.Error), match="differs from what was compiled"):
                loaded(given)


@pytest.mark.parametrize(
    "ask",
    [
        lambda x: x.contiguous() is x,
        lambda x: torch._debug_has_internal_overlap(x),
        lambda x: type(x) in (torch.Tensor, nn.Parameter),
    ],
)
def test_other_questions_about_a_tensor(ask):
    module, model = both(lambda m, x: m.fc(x) + ask(x), x := torch.randn(4, 4))
    assert served(module, model, x, x[:1].expand(4, 4))[0]


def test_a_numpy_key_and_the_factory_of_a_mapping():
    def function(m, given):
        return m.fc(given[1]) + isinstance(next(iter(given)), int) + (given.default_factory is list)

    x = torch.randn(4, 4)
    given = [
        collections.defaultdict(factory, {key: x})
        for factory, key in [(None, 1), (None, np.int64(1)), (list, 1)]
    ]
    assert served(*both(function, given[0]), *given) == (1, 2)


class AsksGradient(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4).requires_grad_(False)

    def forward(self, x):
        y = self.fc(x) + (1 if x.grad is None else 2)
        return y if x.sum() < 1e9 else -y


class AsksClass(AsksGradient):
    def forward(self, x):
        y = self.fc(x) + (1 if isinstance(x, nn.Parameter) else 2)
        return y if x.sum() < 1e9 else -y


@pytest.mark.parametrize("kind", [AsksGradient, AsksClass])
def test_a_question_that_torchscript_answers_otherwise(kind):
    model, x = kind().eval(), torch.randn(4, 4)
    assert served(compiled(model, x, verify=False, device="CPU"), model, x) == (1, 0)
