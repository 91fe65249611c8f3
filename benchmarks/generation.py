"""Greedy `generate()`: porosx beside eager and transformers' compiled static cache, in turns."""

from __future__ import annotations

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import porosx
from benchmarks import timing
from benchmarks.command import default_device, machine, select, table

Generate = Callable[..., torch.Tensor]

TRAINED = {
    "distilgpt2": (transformers.AutoModelForCausalLM, "distilbert/distilgpt2"),
    "t5-small": (transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small"),
    "whisper-tiny": (transformers.AutoModelForSpeechSeq2Seq, "openai/whisper-tiny"),
    "whisper-base": (transformers.AutoModelForSpeechSeq2Seq, "openai/whisper-base"),
}
_LLAMA_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
LLAMA_SHAPES = {
    "smollm2-135m": ((49152, 576, 1536, 30, 9), 3),
    "llama-3.2-1b": ((128256, 2048, 8192, 16, 32), 8),
}
"""With random weights: `_LLAMA_SIZES`, and the key-value heads."""
DEFAULTS = {"cpu": ["distilgpt2", "t5-small", "whisper-tiny"], "cuda": [*LLAMA_SHAPES, "whisper-base"]}
_PAUSE_SECONDS = 0.15
"""The last runner's threads keep the cores busy for a while."""


def build(name: str, device: str) -> Any:
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    if name in TRAINED:
        kind, repository = TRAINED[name]
        return kind.from_pretrained(repository, dtype=dtype).to(device)
    sizes, groups = LLAMA_SHAPES[name]
    config = transformers.LlamaConfig(
        **dict(zip(_LLAMA_SIZES, sizes, strict=True)),
        num_key_value_heads=groups,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    )
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def prompt(model: Any, batch: int, length: int) -> dict[str, Any]:
    """Random tokens, or 30 seconds of noise."""
    if model.main_input_name == "input_features":
        noise = torch.randn(batch, model.config.num_mel_bins, 3000, device=model.device, dtype=model.dtype)
        return {"input_features": noise, "language": "en", "force_unique_generate_call": True}
    tokens = torch.randint(100, 10000, (batch, length), device=model.device)
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def with_static_cache(model: Any, **settings: Any) -> Generate:
    config, own = transformers.CompileConfig(**settings), copy.deepcopy(model)
    config._compile_all_devices = True  # Otherwise transformers compiles only on a GPU.
    return lambda **call: own.generate(**call, cache_implementation="static", compile_config=config)


RUNNERS: dict[str, Callable[[Any], Generate]] = {
    "porosx": lambda model: porosx.compile(model, options=porosx.PorosOptions(cache_dir=None)).generate,
    "eager": lambda model: model.generate,
    "static": with_static_cache,
    "backend": lambda model: with_static_cache(model, backend="porosx", mode=None),
}


def timed(generate: Generate, call: dict[str, Any], count: int) -> tuple[float, torch.Tensor]:
    time.sleep(_PAUSE_SECONDS)
    start = time.perf_counter()
    tokens = generate(**call, do_sample=False, min_new_tokens=count, max_new_tokens=count)
    timing.wait()
    return time.perf_counter() - start, tokens


def measure(name: str, args: argparse.Namespace) -> list[list[str]]:
    torch.manual_seed(0)
    torch.compiler.reset()
    model = build(name, args.device)
    call = prompt(model, args.batch, args.prompt)
    expected = timed(model.generate, call, args.new)[1]
    runners, rows = {}, {}
    for runner in dict.fromkeys(["porosx", *args.runners]):
        start = time.perf_counter()
        try:
            generate = RUNNERS[runner](model)
            same = torch.equal(timed(generate, call, args.new)[1], expected)
        except Exception as error:
            rows[runner] = [f"fails with {type(error).__name__}", *"–––––"]
            continue
        runners[runner] = generate
        rows[runner] = [f"{time.perf_counter() - start:.0f} s", "yes" if same else "no"]
    seconds: dict[tuple[str, int], list[float]] = {}
    for _ in range(args.turns):
        for count in (args.new, 1):
            for runner, generate in runners.items():
                seconds.setdefault((runner, count), []).append(timed(generate, call, count)[0])
    ms = {key: 1e3 * statistics.median(times) for key, times in seconds.items()}
    for runner in runners:
        first, whole = ms[runner, 1], ms[runner, args.new]
        ratio = whole / ms.get(("porosx", args.new), float("nan"))
        rows[runner] += [
            f"{first:.1f}",
            f"{(whole - first) / (args.new - 1):.2f}",
            f"{whole:.0f}",
            f"{ratio:.2f}",
        ]
    return [[name, runner, *row] for runner, row in rows.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(TRAINED | LLAMA_SHAPES)}")
    parser.add_argument("--device", choices=DEFAULTS, default=default_device())
    parser.add_argument("--runners", nargs="+", choices=RUNNERS, default=["eager", "static"])
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--prompt", type=int, default=64, help="tokens in the prompt")
    parser.add_argument("--new", type=int, default=128, help="tokens to generate, at least 2")
    parser.add_argument("--turns", type=int, default=5, help="calls of each runner; the median counts")
    args = parser.parse_args()
    if args.new < 2 or args.turns < 1:
        parser.error("--new must be at least 2, and --turns at least 1")
    transformers.logging.set_verbosity_error()
    names = select(TRAINED | LLAMA_SHAPES, args.models or DEFAULTS[args.device])
    header = ["Model", "Runner", "Compile and first call", "Eager's tokens"]
    header += ["First token, ms", "Later token, ms", "Whole call, ms", "Over porosx"]
    print(table(header, [row for name in names for row in measure(name, args)]))
    print(
        f"{machine(args.device)}, transformers {transformers.__version__}, {torch.get_num_threads()} threads"
    )


if __name__ == "__main__":
    main()
