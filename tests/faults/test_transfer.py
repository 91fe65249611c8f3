"""An argument that is moved to the model's device is still what the caller passed."""

import collections

import pytest
import torch
from torch import nn

from porosx.runtime.compiled import transferring
from tests.faults.test_observations import Doubling
from tests.faults.test_questions import Applying, Row, Table, tagged
from tests.support.small import assert_near, compiled

pytestmark = pytest.mark.filterwarnings("ignore::porosx.errors.PorosWarning")

CPU, META = torch.device("cpu"), torch.device("meta")


def arrived(*given, **options):
    found = []
    transferring(lambda *args: found.extend(args), CPU, META, **options)(*given)
    return found


@pytest.mark.parametrize("make", [torch.clone, nn.Parameter, lambda x: x.as_subclass(Doubling)])
def test_a_tensor_keeps_its_class_its_attributes_and_its_gradient(make):
    x = tagged(make(torch.ones(2)), scale=3, mask=torch.ones(2))
    x.grad = torch.ones(2)
    (moved,) = arrived(x)
    assert (type(moved), moved.scale, moved.requires_grad) == (type(x), 3, x.requires_grad)
    assert moved.is_meta and moved.mask.is_meta and moved.grad.is_meta


@pytest.mark.parametrize(
    "make", [lambda x: Table({0: x}), lambda x: Row([x]), lambda x: collections.UserDict({0: x})]
)
def test_a_container_keeps_its_class_and_its_attributes(make):
    given = make(x := torch.ones(2))
    ([moved],) = arrived([tagged(given, scale=3, first=x)])
    assert (type(moved), moved.scale) == (type(given), 3)
    assert moved[0].is_meta and moved.first is moved[0] and given[0] is x


def test_a_default_of_a_mapping():
    assert arrived(collections.defaultdict(int, x=torch.ones(2)))[0]["absent"] == 0


def test_what_the_model_assigns_reaches_the_caller():
    def forward(items, table):
        items.append(table.pop("y"))
        items[0].seen = True

    x, y = torch.ones(2), torch.ones(2)
    items, table = [x], {"y": y}
    transferring(forward, CPU, META)(items, table)
    assert items[0] is x and items[1] is y and x.seen and not table


def test_strides_and_shared_memory():
    base = torch.ones(64, 8)
    given = base[8:12, ::2], base[9], torch.ones(3).expand(2, 3)
    a, b, c = arrived(*given, keeps_layout=True)
    assert [one.stride() for one in (a, b, c)] == [one.stride() for one in given]
    assert a.untyped_storage() is b.untyped_storage() and a.untyped_storage().nbytes() < base.nbytes / 8
    assert a.storage_offset() > 0 and b.storage_offset() - a.storage_offset() == 8


def asking(m, given):
    x = given[0]
    scale = getattr(given, "scale", 1) * getattr(x, "scale", 1)
    return m.fc(x) * scale + isinstance(x, nn.Parameter) + 2 * x.is_contiguous()


@pytest.mark.gpu
def test_hits_and_misses_of_a_model_that_was_on_the_host():
    model, x = Applying(asking), torch.randn(4, 4)
    module = compiled(model, (Row([x]),), device="GPU")
    unusual = [tagged(x.clone(), scale=3), nn.Parameter(x), x.as_subclass(Doubling), x.repeat(1, 2)[:, ::2]]
    for given in (Row([x]), tagged(Row([x]), scale=3), *(Row([one]) for one in unusual)):
        got, expected = (one(given).detach() for one in (module, model))
        assert type(got) is type(expected)
        assert_near(got.as_subclass(torch.Tensor), expected.as_subclass(torch.Tensor))
    assert (module.stats.engine_calls, module.stats.misses) == (1, 5)


@pytest.mark.gpu
def test_a_write_reaches_another_argument_that_shares_its_memory():
    model = Applying(lambda m, given: m.fc(given[0].add_(1)) + given[1])
    module = compiled(model, ([torch.randn(4, 4), torch.randn(4)],), device="GPU")
    twin = (x := torch.randn(6, 4)).clone()
    assert_near(module([x[2:], x[3]]), model([twin[2:], twin[3]]))
    assert torch.equal(x, twin)
