"""Made-up inputs stay inside the domain of every op that they reach."""

import traceback
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import porosx
from porosx import Input
from porosx.calls.inputs.domain_check import DomainCheck, DomainError, Trust
from porosx.frontends.backend import backend
from tests.support.small import Function, assert_near, compiled

GIVEN = []


@torch.library.custom_op("porosx_domains::rows", mutates_args=())
def rows(table: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
    """Defined only where each row of `shares` adds up to 1. A real kernel would not live to tell."""
    GIVEN.append(bool(((shares.sum(1) - 1).abs() < 2e-3).all()))
    return shares @ table


@rows.register_fake
def _(table, shares):
    return shares @ table


@pytest.fixture
def only_valid_calls():
    GIVEN.clear()
    yield
    assert GIVEN and all(GIVEN)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Parameter(torch.randn(3, 4)), nn.Linear(4, 4)
        self.eval()

    def forward(self, x, shares):
        return self.head(x).relu() + rows(self.table, shares)


class CachingMixture(Mixture):
    last = None

    def forward(self, x, shares):
        self.last = x.shape
        return super().forward(x, shares)


class BranchingMixture(Mixture):
    def forward(self, x, shares):
        if bool(x.sum() > 1e3):
            return torch.ops.porosx_domains.rows(self.table, x[:, :3])
        return self.head(x).relu() + torch.ops.porosx_domains.rows(self.table, shares)


def mixture(batch=2):
    return torch.randn(batch, 4), torch.rand(batch, 3).softmax(1)


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("make", [Mixture, CachingMixture, lambda: torch.jit.script(BranchingMixture())])
def test_a_custom_op_gets_only_what_the_examples_give_it(make, verify, only_valid_calls):
    model, call = make(), mixture()
    module = compiled(model, mixture(), verify=verify)
    assert module.report.coverage
    assert_near(module(*call), model(*call).detach())


def test_compare_keeps_to_a_custom_ops_domain(only_valid_calls):
    assert porosx.compare(Mixture(), mixture(), runs=1).rows[0].median_ms


class Boxes(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.conv, self.pool = nn.Conv2d(4, 4, 1), pool
        self.eval()

    def forward(self, features, boxes):
        return self.pool(self.conv(features).relu(), boxes, 2)


@pytest.mark.parametrize("pool", ["roi_align", "ps_roi_pool"])
@pytest.mark.parametrize("by_shape", [False, True])
def test_boxes_keep_a_valid_batch_index(pool, by_shape, device):
    model = Boxes(getattr(pytest.importorskip("torchvision").ops, pool)).to(device)
    boxes = torch.tensor([[0, 1e5, 2e5, 1e5 + 9, 2e5 + 9], [1, 2, 3, 7, 7], [0, 0, 1, 5, 6]], device=device)
    example, features = torch.randn(2, 2, 4, 8, 8, device=device)
    module = compiled(model, (Input((2, 4, 8, 8)), Input((3, 5))) if by_shape else (example, boxes))
    assert_near(module(features, boxes), model(features, boxes).detach())
    assert module.stats.engine_calls


def test_offsets_given_as_a_range(device):
    model = nn.EmbeddingBag(9, 4).to(device).eval()
    ranges = [
        Input(min_shape=(low,), max_shape=(high,), dtype=torch.int64) for low, high in ((4, 32), (2, 8))
    ]
    module = compiled(model, tuple(ranges))
    module.warmup(tuple(ranges))
    ids, offsets = torch.randint(9, (7,), device=device), torch.tensor([0, 2, 5], device=device)
    assert_near(module(ids, offsets), model(ids, offsets).detach())
    assert not module.stats.misses


class Cache(nn.Module):
    """It has room for the example once, and then for one more row."""

    def __init__(self):
        super().__init__()
        self.keys, self.length = nn.Buffer(torch.zeros(4, 4)), nn.Buffer(torch.zeros((), dtype=torch.int64))
        self.project = nn.Linear(4, 4)
        self.eval()

    def forward(self, x):
        self.keys.index_copy_(0, torch.arange(len(x), device=x.device) + self.length, self.project(x))
        self.length.add_(len(x))
        return x @ self.keys.T


class CountingCache(Cache):
    def __init__(self):
        super().__init__()
        self.count = 0

    def forward(self, x):
        self.keys.index_copy_(0, torch.arange(len(x), device=x.device) + self.count, self.project(x))
        self.count += len(x)
        return x @ self.keys.T


@pytest.fixture
def no_overrun():
    """What a CPU kernel raises, and a caller may swallow, ends CUDA for the process on a GPU."""
    failures = []

    def watched(kernel):
        def run(*args, **kwargs):
            try:
                return kernel.call_boxed(*args, **kwargs)
            except (IndexError, RuntimeError):
                failures.append("".join(traceback.format_stack(limit=20)))
                raise

        return run

    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in ("index_copy", "index_copy_", "_index_put_impl_"):
            kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
            library.impl(name, watched(kernel), "CPU", with_keyset=True)
        with pytest.raises(IndexError):
            torch.zeros(1).index_copy_(0, torch.tensor([1]), torch.ones(1))
        assert failures.pop()
        yield
    assert not failures, failures[0]


CACHES = {
    "buffer": Cache,
    "attribute": CountingCache,
    "scripted": lambda: torch.jit.script(CountingCache()),
    "child": lambda: nn.Sequential(CountingCache(), Function(lambda x: x * x.numpy(force=True).size)).eval(),
}


@pytest.mark.parametrize("name", CACHES)
def test_successive_calls_do_not_overrun_a_cache(name, device, no_overrun):
    model, (example, x) = CACHES[name]().to(device), torch.randn(2, 3, 4, device=device)
    module = compiled(model, example)
    module.warmup(example)
    assert module.report.coverage and module.report.check.verdict == "verified" and module.report.speedup
    module.profile(example)
    with torch.no_grad():
        assert_near(module(x), model(x))


@pytest.mark.parametrize("name", ["buffer", "attribute", "scripted"])
def test_compare_does_not_overrun_a_cache(name, no_overrun):
    options = porosx.PorosOptions(device="CPU", unconst_ops_thres=0)
    original, *rows = porosx.compare(CACHES[name](), torch.randn(3, 4), options, runs=2).rows
    built = [row for row in rows if row.max_error is not None]
    assert original.median_ms and built
    assert all(row.median_ms and row.max_error < 0.05 for row in built)


def test_positions_under_the_backend_print_nothing(device, capfd):
    def step(cache, x, start, weight):
        positions = torch.arange(len(x), device=x.device) + start
        return x @ cache.index_copy(0, positions, (x @ weight).relu()).T

    torch._dynamo.reset()
    cache, x, weight = (torch.randn(rows, 4, device=device) for rows in (4, 3, 4))
    call = cache, x, torch.zeros((), dtype=torch.int64, device=device), weight
    with torch.no_grad():
        assert_near(torch.compile(step, backend=backend)(*call), step(*call))
    assert "Traceback" not in capfd.readouterr().err


def inferring_one_hot(t):
    with torch.inference_mode():
        return F.one_hot(t([3]), 3)


OUTSIDE = {
    "unsorted offsets": lambda t: F.embedding_bag(t([0, 1, 1]), t([[1.0], [2.0]]), t([0, 2, 1])),
    "offsets past the end": lambda t: F.embedding_bag(t([0, 1]), t([[1.0], [2.0]]), t([0, 5])),
    "max_norm": lambda t: F.embedding(t([2]), t([[1.0], [2.0]]), max_norm=1.0),
    "pixel targets": lambda t: F.cross_entropy(t([[[[1.0]], [[2.0]]]]), t([[[2]]])),
    "probabilities": lambda t: F.binary_cross_entropy(t([1.5]), t([1.0])),
    "bernoulli": lambda t: torch.bernoulli(t([-0.5])),
    "multinomial": lambda t: torch.multinomial(t([-1.0, 2.0]), 1),
    "repeats": lambda t: t([1.0, 2.0]).repeat_interleave(t([1, 2]), output_size=2),
    "masked_scatter": lambda t: t([1.0, 2.0]).masked_scatter(t([True, True]), t([1.0])),
    "unpooling": lambda t: F.max_unpool1d(t([[[1.0]]]), t([[[7]]]), 2),
    "lengths": lambda t: nn.utils.rnn.pack_padded_sequence(t([[[1.0]]]), [3]),
    "an assertion": lambda t: torch._assert_async(t(False)),
    "one_hot in inference mode": inferring_one_hot,
}


@pytest.mark.parametrize("name", OUTSIDE)
def test_values_outside_a_domain_never_reach_the_kernel(name, device):
    if "one_hot" in name and device == "cpu":
        pytest.skip("PyTorch checks the classes itself before it scatters")
    with pytest.raises(DomainError), DomainCheck().checking(Trust.ALL):
        OUTSIDE[name](lambda values: torch.tensor(values, device=device))


def test_an_unknown_integer_argument_passes_only_as_it_has_been_seen():
    check, values = DomainCheck(), torch.tensor([2.0, 1.0])

    def search(order):
        return lambda: torch.searchsorted(values, torch.randn(1), sorter=torch.tensor(order))

    assert not check.passes(search([1, 0]))
    assert check.passes(search([1, 0]), Trust.ALL) and check.passes(search([1, 0]))
    assert not check.passes(search([0, 0]))


def test_the_branches_of_cond_are_checked():
    def call(index):
        operands = torch.ones(2), torch.tensor([index])
        return lambda: torch.cond(torch.tensor(True), lambda x, i: x[i], lambda x, i: -x[i], operands)

    check = DomainCheck()
    assert check.passes(call(1))
    assert not check.passes(call(2)) and check.refused
