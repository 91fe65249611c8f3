"""An HTTP service for a saved model, on LitServe: pip install "porosx[serve]"

    python examples/serve.py model.porosx --weights latest.safetensors
    curl 127.0.0.1:8000/predict --json '{"inputs": {"x": [0.5, 1.0, 2.0]}}'

Compile the model for one range whose first axis, the batch, starts at 1. A request is one sample, without
that axis. Each worker watches the weights file, and takes a new one while it goes on answering.
"""

import argparse
import threading
import time
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any

import litserve
import numpy as np
import torch
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import AfterValidator, BaseModel
from safetensors.torch import load
from torch.utils._pytree import tree_leaves, tree_map_only

import porosx

Sample = dict[str, torch.Tensor]
POLL_SECONDS = 0.5


def as_array(value: Any) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind not in "bif":
        raise ValueError("it must be a number, or nested lists of numbers")
    return array


class Request(BaseModel):
    inputs: dict[str, Annotated[Any, AfterValidator(as_array)]]


class Service(litserve.LitAPI):
    """LitServe fails a whole batch when a step raises, so a request's error travels as its value."""

    def __init__(self, path: Path, weights: Path | None, max_batch: int, wait: float) -> None:
        super().__init__(max_batch_size=max_batch, batch_timeout=wait)
        self.path, self.weights = path, weights

    def setup(self, device: str) -> None:
        self.place = torch.device(device)
        where = (
            {"device": "GPU", "device_id": self.place.index}
            if self.place.type == "cuda"
            else {"device": "CPU"}
        )
        self.model = porosx.load(self.path, porosx.PorosOptions(**where, on_shape_miss="error"))
        ranges = {one.name: as_range(one) for one in self.model.report.inputs}
        if len(ranges) < len(self.model.report.inputs) or any(
            r.min_shape[:1] != (1,) for r in ranges.values()
        ):
            raise SystemExit(f"compile {self.path} for one range of shapes, with a batch that starts at 1")
        self.dtypes = {name: one.dtype for name, one in ranges.items()}
        self.most_rows = min(one.max_shape[0] for one in ranges.values())
        self.ranges = ranges
        self.model.warmup(ranges)
        if self.weights:
            seen = self.reload(None)
            threading.Thread(target=self.watch, args=[seen], daemon=True).start()

    def watch(self, seen: object) -> None:
        while True:
            time.sleep(POLL_SECONDS)
            seen = self.reload(seen)

    def reload(self, seen: object) -> object:
        """Take the weights if their file is another than `seen`, and return which it is."""
        if not self.weights.exists():
            return seen
        try:
            status = self.weights.stat()
            if seen != (seen := (status.st_ino, status.st_mtime_ns, status.st_size)):
                state = load(self.weights.read_bytes())  # A mapped file would crash us if it were rewritten.
                if diverged := [key for key, tensor in state.items() if tensor.isnan().any()]:
                    raise ValueError(f"{diverged[0]} holds NaN")
                self.model.load_state_dict(state)
                self.model.warmup(self.ranges)
                print(f"took the weights in {self.weights}", flush=True)
        except Exception as error:  # Whatever is wrong with the file, the old weights go on serving.
            print(f"kept the old weights: {error}", flush=True)
        return seen

    def decode_request(self, request: Request) -> Sample | Exception:
        if request.inputs.keys() != self.dtypes.keys():
            return ValueError(f"inputs must have the keys {list(self.dtypes)}")
        sample = {}
        for name, dtype in self.dtypes.items():
            given = torch.from_numpy(request.inputs[name])
            sample[name] = given.to(dtype)
            if not (sample[name].isfinite() if dtype.is_floating_point else sample[name] == given).all():
                return ValueError(f"{name} must hold finite numbers that fit {dtype}")
        return sample

    def batch(self, inputs: list[Sample | Exception]) -> list[Sample | Exception]:
        return inputs

    def predict(self, requests: Any) -> Any:
        """Samples of one shape run together. None is padded, so no answer depends on its neighbours."""
        if not isinstance(requests, list):  # LitServe does not batch at a size of 1.
            return self.predict([requests])[0]
        answers, alike = dict(enumerate(requests)), defaultdict(list)
        for index, sample in enumerate(requests):
            if not isinstance(sample, Exception):
                alike[tuple(tensor.shape for tensor in sample.values())].append(index)
        for indices in alike.values():
            for start in range(0, len(indices), self.most_rows):
                some = indices[start : start + self.most_rows]
                answers.update(zip(some, self.run([requests[index] for index in some]), strict=True))
        return list(answers.values())

    def run(self, samples: list[Sample]) -> list[Any]:
        batch = {name: torch.stack([one[name] for one in samples]).to(self.place) for name in self.dtypes}
        try:
            result = tree_map_only(torch.Tensor, torch.Tensor.cpu, self.model(**batch))
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, IndexError) as error:  # A shape or an index is out of range.
            return [error] if len(samples) == 1 else [self.run([one])[0] for one in samples]
        result = dict(result) if isinstance(result, dict) else result
        return [(row_of(result, index), len(samples)) for index in range(len(samples))]

    def encode_response(self, answer: Any) -> JSONResponse:
        if isinstance(answer, Exception):
            return JSONResponse({"detail": str(answer)}, 422)
        outputs, batch = answer
        if not all(one.isfinite().all() for one in tree_leaves(outputs) if isinstance(one, torch.Tensor)):
            return JSONResponse({"detail": "the model's result for these inputs is not finite"}, 422)
        return JSONResponse(
            {"outputs": tree_map_only(torch.Tensor, torch.Tensor.tolist, outputs), "batch": batch}
        )


def row_of(result: Any, index: int) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor[index], result)


def as_range(described: Any) -> porosx.Input:
    """A report gives each size as `224` or as `1..32`."""
    low, high = (tuple(int(size.split("..")[end]) for size in described.shape) for end in (0, -1))
    return porosx.Input(min_shape=low, max_shape=high, dtype=getattr(torch, described.dtype))


def refuse(request: Any, error: RequestValidationError) -> JSONResponse:
    """FastAPI's own answer repeats the input, which may be huge, or no valid JSON."""
    return JSONResponse(
        {"detail": "; ".join(f"{one['loc']!a}: {one['msg']}" for one in error.errors()[:3])}, 422
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path, help="a file from porosx.save")
    parser.add_argument("--weights", type=Path, help="a .safetensors state dict, taken whenever it changes")
    parser.add_argument("--host", default="127.0.0.1", help="the service has no authentication or TLS")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--devices", type=int, default=1, help="GPUs, or CPU processes, each with a worker")
    parser.add_argument("--max-batch", type=int, default=8)
    parser.add_argument("--wait", type=float, default=0.005, help="seconds that a batch may take to fill")
    parser.add_argument("--max-request", type=int, default=16 << 20, help="in bytes")
    args = parser.parse_args()
    if not args.model.is_file():
        parser.error(f"there is no file {args.model}")

    on_gpu = args.device == "cuda"
    server = litserve.LitServer(
        Service(args.model, args.weights, args.max_batch, args.wait),
        accelerator=args.device,
        devices=args.devices if on_gpu else 1,
        workers_per_device=1 if on_gpu else args.devices,
        max_payload_size=args.max_request,
    )
    server.app.add_exception_handler(RequestValidationError, refuse)
    server.run(host=args.host, port=args.port, generate_client_file=False, log_level="warning")


if __name__ == "__main__":
    main()
