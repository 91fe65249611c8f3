"""The commands and their flags. Every field of `PorosOptions` is a flag of the same name."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any, NoReturn

from porosx.cli import commands, doctor
from porosx.cli.shapes import parse_input
from porosx.compare.config import parse_device
from porosx.compare.run import PEERS
from porosx.errors import PorosError
from porosx.options import ENGINES, FIELDS, FORMATS, PorosOptions
from porosx.utils import VERSION

_MODEL = "a .pt, .pt2 or .onnx file, or torchvision:NAME (random weights) or torchvision:NAME:DEFAULT"
_INPUT = (
    "one input, as [NAME=]SHAPE[:DTYPE]; repeat it for several. A size may be MIN..MAX or MIN..OPT..MAX: "
    "1x3x224x224, ids=1..32x128:int64. Real values follow an @: @image.npy, scales=@[0.6,1]. "
    "The default is what the model file declares"
)
_TENSORS = "a .npy or .npz file, or one from torch.save"
_ALIASES = {"use_fp16": "--fp16", "use_bf16": "--bf16"}


def _checked(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """argparse shows the message of no other exception than its own."""

    def checked(text: str) -> Any:
        try:
            return parse(text)
        except (ValueError, PorosError) as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked


_FLAGS: dict[str, dict[str, Any]] = {
    "device": {
        "type": _checked(parse_device),
        "help": "cpu, gpu or a GPU's index (default: the GPU if there is one)",
    },
    "device_id": {"type": int, "metavar": "N", "help": "which GPU"},
    "debug": {"help": "log each stage, and show tracebacks"},
    "use_fp16": {"help": "compute in float16"},
    "use_bf16": {"help": "compute in bfloat16"},
    "use_nvidia_tf32": {"help": "allow TF32"},
    "max_workspace_size": {"type": int, "metavar": "BYTES", "help": "TensorRT's workspace"},
    "is_dynamic": {"help": "insist on dynamic shapes; a range in --input implies it"},
    "long_to_int": {"help": "narrow int64 to int32 inside engines"},
    "unconst_ops_thres": {"type": int, "metavar": "N", "help": "leave segments of N ops or fewer in PyTorch"},
    "preprocess_mode": {
        "type": int,
        "metavar": "{0,1}",
        "help": "script (0) or trace (1) a torchvision model",
    },
    "unsupport_op_list": {
        "action": "extend",
        "nargs": "+",
        "metavar": "OP",
        "help": "ops to keep in PyTorch",
    },
    "engine": {"metavar": "NAME", "help": ", ".join(ENGINES)},
    "autotune": {"help": "time the engines and keep the fastest for each part"},
    "static_optimum": {"help": "give a dynamic range's optimum a static engine too"},
    "use_cuda_graph": {"help": "replay CUDA graphs"},
    "verify": {"help": "check the result against the original"},
    "tolerance": {"type": float, "metavar": "ERROR", "help": "the relative error to accept"},
    "require_full_compilation": {"help": "make any fallback an error"},
    "on_shape_miss": {"metavar": "{fallback,error}", "help": "what a call outside the compiled shapes does"},
    "dump_dir": {"metavar": "DIR", "help": "write the graph after each pass, and the report, there"},
    "cache_dir": {"metavar": "DIR", "help": "where built engines are kept"},
    "quantize": {"metavar": "FORMAT", "help": ", ".join(FORMATS)},
    "max_metric_drop": {
        "type": float,
        "metavar": "SHARE",
        "help": "for a metric, which Python can give",
    },
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"porosx: error: {message}; see `{self.prog} --help`\n")


def parser() -> argparse.ArgumentParser:
    root = _Parser(prog="porosx", description="Compile a PyTorch or ONNX model for fast inference.")
    root.add_argument("--version", action="version", version=f"porosx {VERSION}")
    subcommands = root.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, run: Callable[..., Any], text: str) -> argparse.ArgumentParser:
        one = subcommands.add_parser(
            name, help=text, description=text, usage=None if run is doctor.run else "%(prog)s MODEL [flags]"
        )
        one.set_defaults(run=run)
        if run is not doctor.run:
            one.add_argument("model", metavar="MODEL", help=_MODEL)
            one.add_argument(
                "-i", "--input", "--shape", action="append", type=_checked(parse_input), help=_INPUT
            )
            _add_options(one)
        return one

    compiling = command(
        "compile", commands.compile_model, "compile a model, and print how it was partitioned"
    )
    compiling.add_argument("-o", "--output", metavar="FILE", help="save the result, for porosx.load")
    explaining = command("explain", commands.explain_model, "show the partition without building anything")
    for one, flags in ((compiling, ["--report"]), (explaining, ["-o", "--output", "--report"])):
        text = "write the report as .txt, .json, .dot or .html"
        one.add_argument(*flags, dest="report", action="append", default=[], metavar="FILE", help=text)
    comparing = command("compare", commands.compare_model, "time every variant that the device allows")
    comparing.add_argument(
        "-c", "--config", metavar="FILE", help="a YAML file with the device and the shapes"
    )
    comparing.add_argument(
        "-o", "--output", metavar="DIR", help="keep the converted models and the summaries"
    )
    comparing.add_argument("--data", metavar="FILE", help=f"real inputs to measure the error on: {_TENSORS}")
    comparing.add_argument("--peer", action="append", default=[], choices=PEERS, help="time this as well")
    comparing.add_argument("--runs", type=int, metavar="N", help="timed calls of each variant")
    comparing.add_argument(
        "--seconds", type=float, metavar="S", help="make fewer calls where they take longer"
    )
    command("doctor", doctor.run, "show versions, the GPU, and which engines work")
    return root


def _add_options(command: argparse.ArgumentParser) -> None:
    group, defaults = command.add_argument_group("options of the compiler"), PorosOptions()
    for name in FIELDS:
        flags = [f"--{name.replace('_', '-')}", *([_ALIASES[name]] if name in _ALIASES else [])]
        settings = dict(_FLAGS.get(name, {}))
        if isinstance(default := getattr(defaults, name), bool):
            settings["action"] = argparse.BooleanOptionalAction
            settings["help"] = f"{settings.get('help', '')}{' (default: on)' if default else ''}"
        group.add_argument(*flags, dest=name, default=argparse.SUPPRESS, **settings)
    group.add_argument("--calibration", metavar="FILE", help=f"real inputs for --quantize: {_TENSORS}")
    group.add_argument(
        "--no-cache",
        dest="cache_dir",
        action="store_const",
        const=None,
        default=argparse.SUPPRESS,
        help="keep none",
    )
