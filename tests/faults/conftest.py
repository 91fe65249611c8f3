import pytest

from tests.support.programs import Target


@pytest.fixture(
    params=[
        pytest.param(("onnxruntime", True), id="onnxruntime-scripted"),
        pytest.param(("onnxruntime", False), id="onnxruntime-module"),
        pytest.param(("openvino", True), id="openvino-scripted"),
        pytest.param(("tensorrt", True), id="tensorrt-scripted", marks=pytest.mark.gpu),
        pytest.param(("tensorrt", False), id="tensorrt-module", marks=pytest.mark.gpu),
    ]
)
def target(request):
    engine, scripted = request.param
    if engine == "openvino":
        pytest.importorskip("openvino")
    return Target(engine, scripted)
