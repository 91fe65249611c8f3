import warnings

import torch
from torch import nn

import porosx


class Repeating(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 4)

    def forward(self, x, count):
        return self.head(x.repeat(int(count), 1))


def test_a_region_that_keeps_missing_warns_once_and_not_for_empty_tensors():
    model, x = Repeating().eval(), torch.randn(1, 4)
    with warnings.catch_warnings(action="ignore"):
        compiled = porosx.compile(torch.jit.script(model), (x, torch.tensor(3)))

    def warned(count, times):
        with warnings.catch_warnings(record=True, action="always") as found:
            for _ in range(times):
                torch.testing.assert_close(compiled(x, torch.tensor(count)), model(x, count))
        return [str(one.message) for one in found if one.category is porosx.PorosWarning]

    assert not warned(5, 12) and compiled.stats.engine_calls == 12
    assert not warned(0, 12) and not warned(9000, 9)
    (message,) = warned(9000, 20)
    assert "region 0" in message and "9000" in message
    assert compiled.stats.region_misses == 41
