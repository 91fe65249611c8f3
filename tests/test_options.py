import pickle

import pytest
import torch

import porosx
from porosx import PorosError, PorosOptions
from tests.support.small import compiled, convnet, image


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("device", "TPU"),
        ("device_id", -2),
        ("use_fp16", "yes"),
        ("max_workspace_size", 1.5),
        ("unconst_ops_thres", -2),
        ("unconst_ops_thres", True),
        ("preprocess_mode", 2),
        ("unsupport_op_list", "aten::relu"),
        ("unsupport_op_list", [3]),
        ("engine", "tvm"),
        ("tolerance", 0),
        ("tolerance", float("nan")),
        ("on_shape_miss", None),
        ("dump_dir", 3),
    ],
)
def test_a_wrong_value_names_its_field(field, value):
    with pytest.raises(PorosError, match=field):
        PorosOptions(**{field: value})
    with pytest.raises(PorosError, match=field):
        setattr(PorosOptions(), field, value)


def test_a_misspelling_names_the_nearest():
    with pytest.raises(PorosError, match=r"'use_fp61'.*'use_fp16'"):
        PorosOptions(use_fp61=True)
    with pytest.raises(PorosError, match="'unconst_ops_thres'"):
        PorosOptions().unconst_ops_threshold = 1
    with pytest.raises(PorosError, match="'aten::max_pool2d'"):
        PorosOptions(unsupport_op_list=["aten::maxpool2d"])


def test_what_assignment_cannot_check_is_checked_by_compile():
    options = PorosOptions(use_fp16=True)
    options.use_bf16 = True
    with pytest.raises(PorosError, match="choose one"):
        porosx.compile(convnet(), image(), options)
    options = PorosOptions()
    options.unsupport_op_list.append("aten::rleu")
    with pytest.raises(PorosError, match="aten::rleu"):
        porosx.compile(convnet(), image(), options)


def test_setters_and_round_trips():
    options = PorosOptions(unsupport_op_list=[torch.ops.aten.add.Tensor])
    options.set_device("cpu")
    options.set_debug(True)
    assert (options.device, options.debug) == ("CPU", True)
    assert PorosOptions(**options.to_dict()) == options == pickle.loads(pickle.dumps(options))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
@pytest.mark.parametrize(
    ("options", "cause"), [({"device": "GPU"}, 'device="CPU"'), ({"engine": "tensorrt"}, "GPU")]
)
def test_a_gpu_that_is_not_there(options, cause):
    with pytest.raises(PorosError, match=cause):
        compiled(convnet(), image(), **options)
    assert porosx.explain(convnet(), image(), PorosOptions(**options)).coverage == 1


def test_compile_is_silent_unless_debug_is_on(capfd, tmp_path):
    model, x = convnet(), image()
    plain = compiled(model, x)
    assert capfd.readouterr() == ("", "")
    loud = compiled(model, x, debug=True, dump_dir=tmp_path / "dump")
    printed = capfd.readouterr()
    assert "Coverage" in printed.out and "partitioning" in printed.out + printed.err
    assert torch.equal(plain(x), loud(x))
    assert {"00_captured.txt", "report.txt", "report.html"} <= {p.name for p in (tmp_path / "dump").iterdir()}


def test_nothing_lowered_warns():
    with pytest.warns(porosx.PorosWarning, match="nothing was lowered.*unconst_ops_thres"):
        assert compiled(convnet(), image(), unconst_ops_thres=100).report.coverage == 0
