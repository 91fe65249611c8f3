"""An index that eager refuses raises on a CPU, and gives NaN in TensorRT. The next call is right again."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import porosx
from tests.support.programs import assert_ran_in_engine

SIZE = 10


def spread(i):
    return i[:, None].expand(-1, SIZE)


FROM_FRONT = {
    "embedding": lambda x, i: F.embedding(i, x),
    "embedding, int32": lambda x, i: F.embedding(i.clamp(-999, 999).int(), x),
    "embedding_bag": lambda x, i: F.embedding_bag(i, x, torch.arange(2, device=x.device)),
    "index_select": lambda x, i: x.index_select(1, i),
    "gather": lambda x, i: x.gather(0, spread(i)),
    "scatter": lambda x, i: x.scatter(0, spread(i), x[:3] * 2),
    "scatter a number": lambda x, i: x.scatter(0, spread(i), 2.0),
    "scatter_add": lambda x, i: x.scatter_add(0, spread(i), x[:3]),
    "scatter_reduce": lambda x, i: x.scatter_reduce(0, spread(i), x[:3], "amax"),
    "index_add": lambda x, i: x.index_add(0, i, x[:3]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:3] * 2),
    "cross_entropy": lambda x, i: F.cross_entropy(x[:3], i, ignore_index=4),
    "nll_loss": lambda x, i: F.nll_loss(x[1:4], i, x[0].abs(), ignore_index=4, reduction="none"),
    "max_unpool": lambda x, i: F.max_unpool2d(x[None, :1, :3], i[None, None], (1, 3), output_size=(1, SIZE)),
    "one_hot": lambda x, i: F.one_hot(i, SIZE),
}
FROM_EITHER_END = {
    "index": lambda x, i: x[i],
    "index columns": lambda x, i: x[:, i],
    "index twice": lambda x, i: x[torch.arange(3, device=x.device), i],
    "index_put": lambda x, i: x.index_put([i], x[:3] * 2),
    "index_put columns": lambda x, i: torch.ops.aten.index_put(x, [None, i], x[:, :3] * 2),
    "index_put, accumulating": lambda x, i: x.index_put([i], x[:3], accumulate=True),
    "index_fill": lambda x, i: x.index_fill(1, i, 2.0),
    "take": lambda x, i: x[0].take(i),
    "put": lambda x, i: x[0].put(i, x[1, :3]),
}


class Indexing(nn.Module):
    """Each op has a row of indices of its own."""

    def __init__(self, ops):
        super().__init__()
        self.ops = ops

    def forward(self, x, indices):
        return {name: op(x, row) for (name, op), row in zip(self.ops.items(), indices.unbind(), strict=True)}


@pytest.fixture(params=["onnxruntime", "openvino", pytest.param("tensorrt", marks=pytest.mark.gpu)])
def engine(request):
    if request.param == "openvino":
        pytest.importorskip("openvino")
    return request.param


def compiled_for(engine, model, *examples):
    options = porosx.PorosOptions(engine=engine, unconst_ops_thres=0, verify=False, long_to_int=False)
    return porosx.compile(model.eval(), [examples], options)


def is_noticed(compiled, name, x, indices):
    if x.is_cuda:
        return bool(compiled(x, indices)[name].isnan().any())
    try:
        compiled(x, indices)
    except (IndexError, RuntimeError):
        return True
    return False


def test_bad_indices(engine):
    device = "cuda" if engine == "tensorrt" else "cpu"
    ops = FROM_FRONT | FROM_EITHER_END
    if device == "cuda":  # It stays in PyTorch, whose assertion would end this process's use of the GPU.
        del ops["one_hot"]
    model, x = Indexing(ops), torch.randn(SIZE, SIZE, device=device)
    good = torch.tensor([0, 5, SIZE - 1], device=device).repeat(len(ops), 1)
    compiled = compiled_for(engine, model, x, good)
    compiled(x, good)
    if engine != "openvino":  # It leaves arithmetic on int64 to PyTorch.
        assert_ran_in_engine(compiled)

    faults = []
    for row, name in enumerate(ops):
        for value in (-1, -SIZE, -SIZE - 1, -100, SIZE, 2**31 - 1, 2**32 + 1):
            indices = good.clone()
            indices[row, 1] = value
            if name in FROM_EITHER_END and -SIZE <= value < 0:
                indices[row] = torch.tensor([2, value, 7])
            elif not is_noticed(compiled, name, x, indices):
                faults.append(f"{name} takes {value}")
                continue
            else:
                indices, x = good, x + 0.01
            got, wanted = compiled(x, indices)[name], model(x, indices)[name]
            if not torch.allclose(got, wanted, 1e-4, 1e-5):
                faults.append(f"{name} is wrong at or after {value}")
    assert not faults, "\n".join(faults)
    assert compiled.stats.engine_calls > 0
    assert compiled.stats.misses == 0
