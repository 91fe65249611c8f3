import pytest
import torch

from porosx.cuda.hosting import hosting, on_host


@pytest.mark.gpu
def test_a_tensor_that_is_being_hosted_crosses_once():
    weight, turned = torch.randn(6, 6, device="cuda"), torch.randn(6, 6, device="cuda").t()
    views = [weight[None], weight.t(), weight[:3], turned, turned.t(), weight.view(torch.int32)]
    with hosting([weight, turned], weight.device) as pairs:
        got = list(map(on_host, views))
    assert all(one.is_cpu and torch.equal(one, view.cpu()) for one, view in zip(got, views, strict=True))
    assert all(torch.equal(copy, one.cpu()) for one, copy in pairs) and len(pairs) == 1
    assert got[0].data_ptr() == pairs[0][1].data_ptr() != on_host(weight).data_ptr()
