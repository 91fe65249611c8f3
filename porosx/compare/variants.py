"""What a comparison needs of a model, whatever its kind."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from porosx.calls.binding import Binder
from porosx.calls.signature import Call, Examples, Signature
from porosx.options import PorosOptions


class Setting(NamedTuple):
    """How one variant is compiled."""

    engine: str
    fp16: bool = False
    fp16_io: bool = False
    quantize: str | None = None

    @property
    def _format(self) -> str:
        return self.quantize or ("fp16" if self.fp16 else "fp32")

    def __str__(self) -> str:
        return f"{self.engine} {self._format}{', fp16 I/O' if self.fp16_io else ''}"

    @property
    def stem(self) -> str:
        """Of its file."""
        return f"{self.engine}_{self._format}{'_io16' if self.fp16_io else ''}"

    def applied_to(self, options: PorosOptions) -> PorosOptions:
        options = options.replace(
            engine=self.engine, use_fp16=self.fp16, use_bf16=False, on_shape_miss="error"
        )
        if self.quantize:
            return options.replace(quantize=self.quantize)
        # Beside `quantize`, a tolerance is its budget.
        tolerance = None if options.quantize else options.tolerance
        return options.replace(quantize=None, calibration=None, metric=None, tolerance=tolerance)


@dataclass
class BuiltVariant:
    """A variant that is ready to run."""

    function: Callable[..., Any]
    adapt: Callable[[Call], Call] = Call.clone
    """From a call of the original to one of this variant. It is not timed."""
    file: Path | None = None
    file_bytes: int | None = None
    note: str = ""


class Variant(NamedTuple):
    name: str
    build: Callable[[], BuiltVariant]


class ModelVariants(Protocol):
    name: str
    device: torch.device
    binder: Binder
    signatures: list[Signature]
    examples: Examples
    noise: str | None
    """The op with which the model draws noise, if it does. Its variants then have no error."""

    def variants(self, folder: Path) -> Iterator[Variant]:
        """The original first. Each leaves its converted model in `folder`."""
        ...

    def run(self, call: Call) -> Any:
        """The original's result. Its state stays as it was."""
        ...

    def outputs(self, result: Any) -> list[tuple[str, torch.Tensor]]:
        """The tensors of a result, with their names."""
        ...


def settings(device: torch.device) -> Sequence[Setting]:
    """The four variants of the device's own engine."""
    engine = "tensorrt" if device.type == "cuda" else "openvino"
    return [Setting(engine, fp16, fp16_io) for fp16_io in (False, True) for fp16 in (False, True)]


def quantized_settings(device: torch.device, options: PorosOptions) -> Sequence[Setting]:
    """The format that is asked for; else those that real data can calibrate, if there is any."""
    if not options.quantize and options.calibration is None:
        return []
    if device.type == "cpu":
        return [
            Setting(engine, quantize=options.quantize or "int8") for engine in ("onnxruntime", "openvino")
        ]
    formats = [options.quantize] if options.quantize else ["int8", "fp8"]
    return [Setting("triton", fp16=True, quantize=format) for format in formats]


def to_half(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.half() if tensor.dtype == torch.float32 else tensor
