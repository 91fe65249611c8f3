import pytest
import torch

import porosx
from porosx.engines.tensorrt import registry
from porosx.errors import EngineError, PorosError
from tests.engines.tensorrt.tools import build, needs_tensorrt, reasons
from tests.support.graphs import graph_of

aten = torch.ops.aten


@torch.library.custom_op("converter_tests::swish", mutates_args=())
def swish(x: torch.Tensor, beta: float = 1.0) -> torch.Tensor:
    return x * torch.sigmoid(beta * x)


swish.register_fake(lambda x, beta=1.0: torch.empty_like(x))
SWISH = torch.ops.converter_tests.swish


@pytest.fixture(autouse=True)
def no_users_converters(monkeypatch):
    monkeypatch.setattr(registry, "_users", {})


def convert_swish(net, x, beta):
    return x * net.sigmoid(x * beta)


@needs_tensorrt
@pytest.mark.parametrize("spelling", [swish, SWISH, SWISH.default, "converter_tests::swish"])
def test_a_custom_op_is_supported_while_its_converter_is_registered(spelling):
    graph = graph_of(swish, torch.randn(2, 3))
    assert "no converter for converter_tests::swish" in reasons(graph)[0]
    porosx.register_converter(spelling)(convert_swish)
    assert build(graph)
    porosx.unregister_converter(spelling)
    assert "no converter" in reasons(graph)[0]


@pytest.mark.gpu
def test_a_custom_op_runs_in_the_engine():
    class Model(torch.nn.Module):
        def forward(self, x):
            return swish(x + 1, 2.0)

    porosx.register_converter(swish)(convert_swish)
    x = torch.randn(4, 8, device="cuda")
    compiled = porosx.compile(Model().eval(), [x], porosx.PorosOptions(unconst_ops_thres=0))
    assert [segment.engine for segment in compiled.report.segments] == ["tensorrt"]
    torch.testing.assert_close(compiled(-x), Model()(-x))


@needs_tensorrt
def test_a_users_converter_wins_and_gets_the_defaults():
    seen = []

    @porosx.register_converter(aten.softplus)
    def softplus(net, x, beta, *, threshold):
        seen.append((beta, threshold))
        return x

    build(graph_of(lambda x: aten.softplus(x, 3), torch.randn(2)))
    assert seen == [(3, 20)]


def test_the_latest_converter_wins_over_one_for_an_overload():
    porosx.register_converter(SWISH.default)(lambda net, x: x)
    porosx.register_converter(SWISH)(convert_swish)
    assert registry.find(SWISH.default).function is convert_swish


def test_an_argument_that_the_converter_does_not_take_is_declined_unless_at_its_default():
    porosx.register_converter(swish)(lambda net, x: x * net.sigmoid(x))
    assert reasons(graph_of(lambda x: swish(x, 1.0), torch.randn(2))) == []
    assert (
        "does not take the argument 'beta'" in reasons(graph_of(lambda x: swish(x, 2.0), torch.randn(2)))[0]
    )


def test_a_dynamic_size_is_declined_where_the_converter_wants_an_int():
    @porosx.register_converter(aten.add.Tensor)
    def add(net, x, other: int):
        return x + other

    graph = graph_of(lambda x: x + x.size(0), torch.randn(3), ranges={0: {0: (2, 5)}})
    assert "'other' depends on a dynamic size" in reasons(graph)[0]


@pytest.mark.parametrize(("answer", "reason"), [("too steep", "too steep"), (True, "declines")])
def test_the_predicates_reason_is_reported(answer, reason):
    porosx.register_converter(swish, unless=lambda node: answer)(convert_swish)
    assert reason in reasons(graph_of(swish, torch.randn(2)))[0]


@needs_tensorrt
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda net, x: x.to(torch.float16), r"returned Value\(float16\[2, 3\]\), and PyTorch gives float32"),
        (lambda net, x: net.transpose(x, 0, 1), r"returned Value\(float32\[3, 2\]\)"),
        (lambda net, x: None, "returned None"),
        (lambda net, x: x if x > 0 else -x, "use net.where"),
        (lambda net, x: x @ x, "dimension"),
    ],
)
def test_a_faulty_converter_is_named(function, message):
    porosx.register_converter(swish)(function)
    with pytest.raises(EngineError, match=f"converter_tests::swish.*{message}"):
        build(graph_of(swish, torch.randn(2, 3)))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: porosx.register_converter(), "needs an op"),
        (lambda: porosx.register_converter(torch.relu), "is not an op"),
        (lambda: porosx.register_converter(convert_swish), "is not an op"),
        (lambda: porosx.register_converter("aten::rellu"), "is not an op"),
        (lambda: porosx.register_converter(aten.relu, unless="never"), "unless must be a function"),
        (lambda: porosx.register_converter(aten.relu)(3), "must be a function"),
        (lambda: porosx.register_converter(aten.relu.default)(convert_swish), r"takes \(net, self\)"),
        (lambda: porosx.unregister_converter(aten.relu), "no converter was registered"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(PorosError, match=message):
        mistake()
    assert registry.fingerprint() == ""


def test_the_fingerprint_follows_code_and_captured_values():
    def scaling(factor):
        return lambda net, x: x * factor

    def fingerprint(function):
        porosx.register_converter(swish)(function)
        return registry.fingerprint()

    class Scaling:
        def __init__(self, factor):
            self.factor = factor

        def __call__(self, net, x):
            return x * self.factor

    functions = [
        Scaling(2),
        Scaling(3),
        scaling(2),
        scaling(3),
        scaling(torch.ones(2000)),
        scaling(torch.eye(2000)[1000]),
        convert_swish,
    ]
    assert len({fingerprint(function) for function in functions}) == len(functions)
    assert fingerprint(scaling(2)) == fingerprint(scaling(2))
    assert fingerprint(Scaling(2)) == fingerprint(Scaling(2))
