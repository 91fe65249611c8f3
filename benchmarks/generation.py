"""Greedy `generate()`: porosx beside eager and transformers' compiled static cache.

On a CPU the runners take turns in one process. On a GPU each is a job of `pool`, with empty caches.
"""

from __future__ import annotations

import copy
import functools
import gc
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers

import porosx
from benchmarks import command, pool, timing
from benchmarks.command import number
from porosx.frontends.backend import backend

Generate = Callable[..., Any]
Results = dict[str, dict[str, dict[str, Any]]]
"""By case and runner."""

TRAINED = {
    "distilgpt2": (transformers.AutoModelForCausalLM, "distilbert/distilgpt2"),
    "t5-small": (transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small"),
    "whisper-tiny": (transformers.AutoModelForSpeechSeq2Seq, "openai/whisper-tiny"),
}


def _llama(vocabulary: int, width: int, mlp: int, layers: int, heads: int, groups: int) -> Any:
    return transformers.AutoModelForCausalLM, transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=groups,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    )


def _whisper(width: int, layers: int, heads: int) -> Any:
    sizes = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
    both = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    return transformers.AutoModelForSpeechSeq2Seq, transformers.WhisperConfig(d_model=width, **both)


SHAPES = {
    "smollm2-135m": functools.partial(_llama, 49152, 576, 1536, 30, 9, 3),
    "llama-3.2-1b": functools.partial(_llama, 128256, 2048, 8192, 16, 32, 8),
    "whisper-base": functools.partial(_whisper, 512, 6, 8),
}
"""With random weights."""


class Case(NamedTuple):
    model: str
    batch: int = 1
    prompt: int = 64
    new: int = 128


CASES = {name: Case(name) for name in TRAINED | SHAPES} | {
    "llama-3.2-1b, batch 8": Case("llama-3.2-1b", batch=8),
    "llama-3.2-1b, prompt 4096": Case("llama-3.2-1b", prompt=4096),
}
DEFAULTS = {"cpu": list(TRAINED), "cuda": [name for name in CASES if name not in TRAINED]}
_QUANTISED = ("llama-3.2-1b",)
"""The cases in which the GPU's run has 8-bit weights too."""
_INT8_BUDGET = 0.15
"""Random weights lose about 7% in 8 bits, which is past the default budget."""
_PAUSE_SECONDS = 0.15
"""The last runner's threads keep the cores busy for a while."""
_EAGER_TOKENS, _TIMED_SECONDS = 12, 0.6


def build(name: str, device: str) -> Any:
    torch.manual_seed(0)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    if name in TRAINED:
        kind, repository = TRAINED[name]
        return kind.from_pretrained(repository, dtype=dtype).to(device)
    kind, config = SHAPES[name]()
    with torch.device(device):
        return kind.from_config(config, dtype=dtype).eval()


def prompt(model: Any, case: Case) -> dict[str, Any]:
    """Random tokens, or 30 seconds of noise."""
    if model.main_input_name == "input_features":
        shape = (case.batch, model.config.num_mel_bins, 3000)
        noise = torch.randn(shape, device=model.device, dtype=model.dtype)
        language = {"language": "en"} if case.model in TRAINED else {}
        return {"input_features": noise, "force_unique_generate_call": True, **language}
    tokens = torch.randint(100, 10000, (case.batch, case.prompt), device=model.device)
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def with_porosx(model: Any, **options: Any) -> Generate:
    module = porosx.compile(model, options=porosx.PorosOptions(cache_dir=None, **options))
    print(*module.report.notes, sep="\n")
    return lambda **call: module.generate(**call)


def with_static_cache(model: Any, **settings: Any) -> Generate:
    config, own = transformers.CompileConfig(**settings), copy.deepcopy(model)
    config._compile_all_devices = True  # Otherwise transformers compiles only on a GPU.
    return lambda **call: own.generate(**call, cache_implementation="static", compile_config=config)


RUNNERS: dict[str, Callable[[Any], Generate]] = {
    "porosx": with_porosx,
    "porosx, int8_weights": functools.partial(with_porosx, quantize="int8_weights", tolerance=_INT8_BUDGET),
    "eager": lambda model: model.generate,
    "static": with_static_cache,
    "backend": functools.partial(with_static_cache, backend=backend, mode=None),
}


def timed(generate: Generate, call: dict[str, Any], count: int) -> tuple[float, torch.Tensor]:
    """Milliseconds, and the tokens."""
    start = time.perf_counter()
    tokens = generate(**call, do_sample=False, min_new_tokens=count, max_new_tokens=count)
    timing.wait()
    return 1e3 * (time.perf_counter() - start), tokens


def _times(firsts: list[float], wholes: list[float], count: int, new: int) -> dict[str, float]:
    """From calls for one token and for `count`."""
    first = statistics.median(firsts)
    later = (statistics.median(wholes) - first) / (count - 1)
    return {"first_ms": first, "later_ms": later, "whole_ms": first + later * (new - 1)}


@torch.no_grad()
def agreement(model: Any, call: dict[str, Any], tokens: torch.Tensor, new: int) -> float:
    """The share of the new tokens that eager, given the tokens before them, ranks among its first three.

    Random weights leave near ties, after the first of which two right runners go different ways.
    """
    if model.config.is_encoder_decoder:
        given = {model.main_input_name: call[model.main_input_name], "decoder_input_ids": tokens[:, :-1]}
    else:
        given = {"input_ids": tokens[:, :-1], "logits_to_keep": new}
    logits = model(**given).logits[:, -new:]
    chosen = logits.gather(2, tokens[:, -new:, None])
    return float(((logits > chosen).sum(2) < 3).float().mean())


def run(case: str, runner: str, worker: pool.Worker, **changes: int) -> None:
    """One job on a GPU. Eager is timed over fewer tokens, since all other jobs wait meanwhile."""
    transformers.logging.set_verbosity_error()
    sizes, model = CASES[case]._replace(**changes), build(CASES[case].model, "cuda")
    call, start = prompt(model, sizes), worker.clock()
    generate = RUNNERS[runner](model)
    _, tokens = timed(generate, call, sizes.new)
    worker.record(compile_s=worker.clock() - start, agreement=agreement(model, call, tokens, sizes.new))
    del model
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    timed(generate, call, sizes.new)
    worker.record(reserved=torch.cuda.max_memory_reserved(), allocated=torch.cuda.max_memory_allocated())
    count = _EAGER_TOKENS if runner == "eager" else sizes.new
    timed(generate, call, 1)
    firsts, wholes = [], []
    with worker.alone():
        timing.await_idle_gpu()
        while len(wholes) < 5 and (len(wholes) < 2 or sum(wholes) < 1e3 * _TIMED_SECONDS):
            wholes.append(timed(generate, call, count)[0])
            firsts.append(timed(generate, call, 1)[0])
    worker.record(**_times(firsts, wholes, count, sizes.new))


def jobs(cases: list[str], runners: list[str], **changes: int) -> dict[tuple[str, str], pool.Job]:
    """The slowest to compile come first."""
    pairs = [(case, "porosx, int8_weights") for case in cases if case in _QUANTISED]
    pairs += [(case, runner) for runner in sorted(runners, key="eager".__eq__) for case in cases]
    return {pair: pool.Job(": ".join(pair), functools.partial(run, *pair, **changes)) for pair in pairs}


def in_turns(case: Case, names: list[str], turns: int) -> dict[str, dict[str, Any]]:
    torch.compiler.reset()
    model = build(case.model, "cpu")
    call, runners, results = prompt(model, case), {}, dict[str, dict[str, Any]]()
    expected = timed(model.generate, call, case.new)[1]
    for name in names:
        start = time.perf_counter()
        try:
            generate = RUNNERS[name](model)
            same = torch.equal(timed(generate, call, case.new)[1], expected)
        except Exception as error:
            results[name] = {"failure": type(error).__name__}
        else:
            runners[name], results[name] = generate, {"compile_s": time.perf_counter() - start, "same": same}
    times: dict[tuple[str, int], list[float]] = {}
    for _ in range(turns):
        for count in (case.new, 1):
            for name, generate in runners.items():
                time.sleep(_PAUSE_SECONDS)
                times.setdefault((name, count), []).append(timed(generate, call, count)[0])
    for name in runners:
        results[name] |= _times(times[name, 1], times[name, case.new], case.new, case.new)
    return results


def markdown(results: Results) -> str:
    def share(result: dict[str, Any], base: dict[str, Any], key: str) -> str:
        return number(result[key] / base[key] if key in result and key in base else None, ".2f", "×")

    header = [
        "Case",
        "Runner",
        "Compile and first call",
        "Eager's tokens",
        "First token, ms",
        "Later token, ms",
    ]
    header += ["Whole call, ms", "Over porosx", "GPU memory, of eager's"]
    rows = [
        [
            case,
            runner + (f" (fails with {one['failure']})" if "failure" in one else ""),
            number(one.get("compile_s"), ".0f", " s"),
            ("yes" if one["same"] else "no") if "same" in one else number(one.get("agreement"), ".0%"),
            number(one.get("first_ms"), ".1f"),
            number(one.get("later_ms"), ".2f"),
            number(one.get("whole_ms"), ".0f"),
            share(one, runners.get("porosx", {}), "whole_ms"),
            share(one, runners.get("eager", {}), "reserved"),
        ]
        for case, runners in results.items()
        for runner, one in runners.items()
    ]
    return command.table(header, rows)


def main() -> None:
    parser = command.parser(__doc__, limit=400)
    parser.add_argument("cases", nargs="*", help=f"of {'; '.join(CASES)}")
    parser.add_argument("--device", choices=DEFAULTS, default=command.default_device())
    parser.add_argument("--runners", nargs="+", choices=RUNNERS, default=["eager", "static"])
    parser.add_argument("--turns", type=int, default=5, help="calls of each runner on a CPU")
    for size, meaning in (
        ("batch", "sequences"),
        ("prompt", "tokens in the prompt"),
        ("new", "tokens to make"),
    ):
        parser.add_argument(f"--{size}", type=int, help=f"{meaning}, in place of each case's")
    args = parser.parse_args()
    if (args.new is not None and args.new < 2) or args.turns < 1:
        parser.error("--new must be at least 2, and --turns at least 1")
    transformers.logging.set_verbosity_error()
    cases = command.select(CASES, args.cases or DEFAULTS[args.device])
    sizes = {size: getattr(args, size) for size in Case._fields[1:] if getattr(args, size)}
    runners, output = list(dict.fromkeys(["porosx", *args.runners])), command.Output(args.out, "generation")
    results: Results = {case: {} for case in cases}
    if args.device == "cpu":
        results = {case: in_turns(CASES[case]._replace(**sizes), runners, args.turns) for case in cases}
    else:
        planned = jobs(cases, runners, **sizes)
        for (case, runner), job in planned.items():
            results[case][runner] = job.result
        for job in pool.run(list(planned.values()), args.jobs, args.limit):
            output.log(job)
    machine = f"{command.machine(args.device)}, transformers {transformers.__version__}"
    text = f"{markdown(results)}\n\n{machine}" + f", {torch.get_num_threads()} threads" * (
        args.device == "cpu"
    )
    output.write(results, text)
    print(text)


if __name__ == "__main__":
    main()
