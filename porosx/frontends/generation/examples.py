"""The example calls that each part is compiled for, and their ranges."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from porosx.calls.signature import Call, Examples, Range, Signature
from porosx.frontends.generation.decoder import Decoder
from porosx.frontends.generation.limits import DECODE_BATCH, LONGEST, UNBOUNDED, Limits

SOURCE_LENGTH, _LONG_EXAMPLE = 7, 700


def random_tokens(config: Any, shape: Sequence[int], generator: torch.Generator) -> Tensor:
    return torch.randint(min(config.vocab_size, 1000), shape, generator=generator)


def ranged(
    calls: list[Call], names: list[str], axes: Sequence[Sequence[str | None]], limits: Limits, **largest: int
) -> Examples:
    """`axes` names the leading axes of each tensor that vary, up to `largest` or else the source's limit."""
    largest |= {"batch": limits.batch, "source_mask": LONGEST}
    signature = Signature.of(calls[-1:], names)
    sizes = {"batch": limits.batch // 2} if limits != UNBOUNDED and limits.batch > DECODE_BATCH else {}
    for call in calls:
        for tensor, named in zip(call.flatten()[0], axes, strict=True):
            sizes |= {
                name: max(n, sizes.get(name, 2)) for name, n in zip(named, tensor.shape, strict=False) if name
            }
    tensors = tuple(
        dataclasses.replace(
            spec,
            shape=(
                *(name or n for name, n in zip(named, spec.shape, strict=False)),
                *spec.shape[len(named) :],
            ),
        )
        for spec, named in zip(signature.tensors, axes, strict=True)
    )
    symbols = {
        name: Range(1, size, max(size, largest.get(name, limits.source))) for name, size in sizes.items()
    }
    return Examples(Signature(signature.structure, tensors, symbols), calls, size_oblivious=True)


def step_examples(decoder: Decoder, calls: list[Call], limits: Limits, new: str | None) -> Examples:
    """`new` names the number of new tokens, unless that is one."""
    rows = [("total" if one.window is None else f"window_{one.window}", "batch") for one in decoder.layers]
    *_, positions, keep, encoded = calls[-1].args
    axes: list[tuple[str | None, ...]] = [("batch", new), ("batch", "total"), (), *rows, *rows]
    axes += [("batch", new)] * (positions is not None) + [("kept",)] * (keep is not None)
    if encoded is not None:
        axes += [("batch", "source"), ("batch", "source_mask")]
        axes += [("batch", None, "source")] * 2 * len(encoded["keys"])
    parameters = ["tokens", "mask", "position", "keys", "values", "position_ids", "logits_to_keep", "encoded"]
    chunk = decoder.chunk if limits == UNBOUNDED else limits.chunk
    windows = {name: limits.rows for name, _ in rows}
    largest = {"total": limits.rows, "new": chunk, "kept": min(chunk, limits.kept)}
    return ranged(list(map(_first_seen, calls)), parameters, axes, limits, **windows | largest)


def _first_seen(call: Call) -> Call:
    """What attention gives for a query that sees no key depends on the kernel, so none may be compared."""
    tokens, mask, *rest = call.args
    return Call((tokens, functional.pad(mask[:, 1:], (1, 0), value=1), *rest), {})


def lengthened(decoder: Decoder, call: Call, new: int, spare: int) -> list[Call]:
    """The call with more tokens and rows, so that a GPU's kernels are checked over many tiles."""
    if (decoder.longest or 0) < _LONG_EXAMPLE:
        return []

    def repeated(tensor: Tensor, axis: int, count: int) -> Tensor:
        return tensor.index_select(axis, torch.arange(count, device=tensor.device) % tensor.shape[axis])

    tokens, mask, position, keys, values, position_ids, keep, encoded = call.args
    generator = torch.Generator().manual_seed(new)
    return [
        Call(
            (
                random_tokens(decoder.text_config, (len(tokens), new), generator).to(tokens.device),
                functional.pad(mask, (0, _LONG_EXAMPLE - mask.shape[1]), value=1),
                torch.full_like(position, _LONG_EXAMPLE - new - spare),
                *([repeated(one, 0, _LONG_EXAMPLE) for one in some] for some in (keys, values)),
                None if position_ids is None else repeated(position_ids, 1, new),
                None if keep is None else keep + (new - len(keep)),
                encoded,
            ),
            {},
        )
    ]


def with_blind_queries(examples: Examples) -> Call:
    """The first example of the step, padded on the left again."""
    call = examples.calls[0].clone()
    call.args[1][1:, 0] = 0
    return call


def token_examples(model: Any) -> dict[str, Tensor] | None:
    """Inputs for an encoder of text."""
    if model.main_input_name != "input_ids":
        return None
    tokens = random_tokens(model.get_encoder().config, (2, SOURCE_LENGTH), torch.Generator().manual_seed(0))
    mask = torch.ones_like(tokens)
    mask[1, -2:] = 0
    return {"attention_mask": mask.to(model.device), "input_ids": tokens.to(model.device)}


def spectrogram_examples(model: Any) -> dict[str, Tensor] | None:
    """A guess from the config, for an encoder of speech that has a position for every second frame."""
    bins, positions = (getattr(model.config, name, None) for name in ("num_mel_bins", "max_source_positions"))
    if model.main_input_name != "input_features" or not (bins and positions):
        return None
    noise = torch.randn(1, bins, 2 * positions, generator=torch.Generator().manual_seed(0))
    return {"input_features": noise.to(model.device, model.dtype)}
