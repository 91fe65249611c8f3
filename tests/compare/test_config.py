import pytest

import porosx
from porosx.compare.config import read_config
from tests.support import onnx_models

CONFIG = """# samples
device: 2  # cpu or 0, 1, 2, 3 ...
input:
    timestep: {min_shape: [1], max_shape: [1], use_shape: [1]}
    sample:
        min_shape: [1, 9, 4, 4]
        max_shape: [4, 9, 8, 8]
        use_shape: [2, 9, 8, 8]
output:
    out_sample:
        use_shape: [2, 4, 8, 8]
"""
SPELLINGS = {
    "plain": CONFIG.encode(),
    "BOM": CONFIG.encode("utf-8-sig"),
    "CRLF": CONFIG.replace("\n", "\r\n").encode(),
    "UTF-16": CONFIG.replace("\n", "\r\n").encode("utf-16"),
    "letter case": CONFIG.replace("device", "Device").replace("use_shape", "USE_SHAPE").encode(),
    "quoted": CONFIG.replace("2  #", "'2' #").replace("[2, 9, 8, 8]", '["2", "9", "8", "08"]').encode(),
    "shapes as text": CONFIG.replace("[2, 9, 8, 8]", "2x9x8x8")
    .replace("[1, 9, 4, 4]", "(1, 9, 4, 4)")
    .encode(),
    "cuda": CONFIG.replace("device: 2", "device: CUDA:2").encode(),
    "merge key": CONFIG.replace("min_shape: [1, 9, 4, 4]", "<<: {min_shape: [1, 9, 4, 4]}").encode(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_reads_the_same_however_it_was_saved(tmp_path, spelling):
    (tmp_path / "config.yml").write_bytes(SPELLINGS[spelling])
    config = read_config(tmp_path / "config.yml")
    assert config.device == {"device": "GPU", "device_id": 2}
    assert config.inputs["sample"].shapes == ((1, 9, 4, 4), (2, 9, 8, 8), (4, 9, 8, 8))
    assert config.outputs == {"out_sample": (2, 4, 8, 8)}


def test_names_stay_text(tmp_path):
    names = ["0", "no", "=", "=1+1", "null", "1.10"]
    (tmp_path / "config.yml").write_text("input:\n" + "".join(f"  {n}: {{use_shape: []}}\n" for n in names))
    assert list(read_config(tmp_path / "config.yml").inputs) == names


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("    sample:", "    smaple:", r"input\.smaple is not an input of the model, which has 'sample'"),
        (
            "[4, 9, 8, 8]",
            "[4, 12, 8, 8]",
            r"input\.sample\.max_shape has the size 12 on axis 1, which the model fix",
        ),
        ("[2, 9, 8, 8]", "[5, 9, 8, 8]", r"input\.sample\.use_shape is outside its range on axis 0"),
        ("[1, 9, 4, 4]", "[1, 9, 4]", r"input\.sample\.min_shape has 3 axes"),
        ("[1, 9, 4, 4]", "[-1, 9, 4, 4]", r"input\.sample\.min_shape must be sizes"),
        ("        use_shape: [2, 9, 8, 8]\n", "", r"input\.sample\.use_shape is missing"),
        ("min_shape: [1, 9", "min_shap: [1, 9", r"input\.sample\.min_shap .* did you mean min_shape"),
        ("    timestep:", "    sample:", "line 5: sample is given twice"),
        ("out_sample:", "out:", r"output\.out is not an output"),
        ("[2, 4, 8, 8]", "[1, 4, 8, 8]", r"output\.out_sample\.use_shape is .* returns \[2, 4, 8, 8\]"),
        ("device: cpu", "device: tpu", "device must be cpu, gpu or a GPU's index"),
        ("device: cpu", "device: 99", "device asks for GPU 99"),
        ("    sample:", "\tsample:", "line 5.*not tabs"),
        ("device: cpu", "device:\xc2\xa0cpu", "no-break spaces"),
        ("# samples", "```yaml", "line 1.*Markdown"),
        ("# samples", "# caf\xe9", "save it as UTF-8"),
    ],
)
def test_a_mistake_names_its_key(tmp_path, old, new, message):
    text = CONFIG.replace("device: 2", "device: cpu")
    (tmp_path / "config.yml").write_bytes(text.replace(old, new).encode("latin-1"))
    with pytest.raises(porosx.PorosError, match=message):
        porosx.compare(onnx_models.denoiser(tmp_path / "m.onnx"), config=tmp_path / "config.yml")
