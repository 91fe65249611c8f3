"""Probe a model's cache, check its step against it, and compile the step and its companions."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import cache_utils

from porosx.calls.inputs.domain_check import DomainCheck, Trust
from porosx.calls.signature import Call, Examples, Signature
from porosx.calls.structure import flatten
from porosx.errors import CaptureError, summary
from porosx.frontends.generation.caches import LayerSpec, Miss
from porosx.frontends.generation.cross import CrossAttentionCache, quickest_to_trace
from porosx.frontends.generation.decoder import Decoder, new_cache
from porosx.frontends.generation.examples import (
    SOURCE_LENGTH,
    lengthened,
    random_tokens,
    ranged,
    step_examples,
    token_examples,
)
from porosx.frontends.generation.limits import BOUNDED, DECODE_BATCH, LONGEST, UNBOUNDED, Limits, round_up
from porosx.frontends.generation.step import Encoder, Keywords, ModelStep, run
from porosx.process import exact_float32, meanwhile
from porosx.verify.measure import FLOORS, MARGIN, Trial, judge, relative_error

Build = Callable[[str, nn.Module, Examples], None]
"""Compiles a module under a name. Raises `CaptureError`."""


STEP, DECODE, CROSS, ENCODER = "step", "decode step", "cross-attention cache", "encoder"
_SPARE_ROWS, _LONG_PROMPT = 13, 72
_LONGER_PROMPT = 200
"""With two rows it reaches the tiles that a long prompt gets."""
_SAME_KERNELS = 1e-5
"""The error between two runs on equal shapes. Experts may still get other numbers of tokens."""
_PRECISIONS = {torch.float16: "fp16", torch.bfloat16: "bf16"}


def probe(model: Any, recording: Callable[[], AbstractContextManager[None]]) -> Decoder:
    """The model's decoder, which runs in PyTorch. Raises `Miss` if its cache is not keys and values.

    `recording` is slow, and is around one run with a mask and positions and one without.
    """
    names, eager = Keywords.of(model), functools.partial(run, model)
    try:
        if names.cache not in names.parameters:
            raise Miss("its forward takes no key-value cache")
        with recording():
            results, (*_, cache) = zip(*_conversation(model, names, eager, False, None), strict=True)
            unpadded, expected = _tensors(results), {True: _results(model, names, eager)}
        layers = getattr(cache, "self_attention_cache", cache).layers
        while _is_empty(layers[-1]):
            layers.pop()
        specs = list(map(LayerSpec.of, layers))
        expected[False], counts = unpadded, {}
        if names.positions:
            padded = (_results(model, names, eager, positions=how) for how in (None, "counted"))
            expected[False] = _results(model, names, eager, padded=False)
            counts = {True: not _difference(*padded), False: not _difference(unpadded, expected[False])}
        whole = _depends_on_length(model, names)
    except (Miss, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise Miss(f"its forward does not run on tokens and a cache alone ({summary(error)})") from error
    decoder = Decoder(
        model,
        model.device,
        names,
        specs,
        counts,
        _unbuilt,
        CrossAttentionCache(model),
        _unbuilt,
        LONGEST,
        LONGEST,
        expected=expected,
    )
    parts = {name: getattr(decoder.limits(), name) for name in ("chunk", "batch", "kept")}
    return decoder if whole else dataclasses.replace(decoder, **parts)


def _is_empty(layer: Any) -> bool:
    """It is spare, or stands for a layer that reads the keys and values of an earlier one."""
    is_placeholder = type(layer) is getattr(cache_utils, "DummyLayer", None)
    return is_placeholder or not getattr(layer, "is_initialized", True)


def _depends_on_length(model: Any, names: Keywords) -> bool:
    """Whether a prompt's last position changes the tokens before it, as under LongRoPE. It cannot be cut."""
    longest = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
    if not names.positions or not longest:
        return False

    def ending_far_away(given: dict[str, Any]) -> Any:
        given[names.positions or ""][:, -1] = longest - 1
        return model(**given)

    def earlier_tokens(forward: Callable[[dict[str, Any]], Any]) -> Tensor:
        result, _ = next(_conversation(model, names, forward, padded=False))
        return result[0][:, :-1]

    near = earlier_tokens(functools.partial(run, model))
    try:
        with DomainCheck().checking(Trust.ALL):  # On a GPU an index outside a table would end the process.
            far = earlier_tokens(ending_far_away)
    except IndexError:  # Its positions are rows of a table.
        return False
    return relative_error(far, near) > _SAME_KERNELS


def _unbuilt(*args: Any) -> Any:
    raise Miss("it has not been compiled")


def build_decoder(decoder: Decoder, limits: Limits, build: Build) -> str | None:
    """Returns why a GPU gets no decode step. Raises `Miss` if no form of the step is faithful and a graph."""
    reasons, is_bounded = list[str](), limits != UNBOUNDED
    wants_decode = is_bounded and limits.batch <= DECODE_BATCH

    def build_cross(calls: list[Call]) -> None:
        if decoder.names.has_encoder:
            states = [Call((call.args[-1]["states"],), {}) for call in (calls[0], calls[-1])]
            examples = ranged(states, ["states"], [("batch", "source")], limits)
            with exact_float32():
                module = quickest_to_trace(decoder.model, *states[0].args)
            try:
                build(CROSS, module, examples)
            except CaptureError as error:
                raise Miss(_reason(error)) from error

    def build_others(step: ModelStep, calls: list[Call]) -> None:
        with meanwhile(lambda: build_cross(calls)):
            try:
                if wants_decode and not step.by_size:
                    own = _checked_calls(decoder, step, _SPARE_ROWS)
                    own = [own[1], *lengthened(decoder, own[1], 1, _LONG_PROMPT), own[-1]]
                    build(DECODE, step, step_examples(decoder, own, limits, None))
            except CaptureError as error:
                reasons.append(_reason(error))

    for by_size in (False, True):
        step = ModelStep(decoder.model, [spec.window for spec in decoder.layers], by_size)
        try:
            calls = _checked_calls(decoder, step)
            calls = [calls[0], calls[1], calls[3], calls[-1]]
            if is_bounded:
                lengths = (min(length, limits.chunk) for length in (_LONG_PROMPT, _LONGER_PROMPT))
                longer = [one for n in lengths for one in lengthened(decoder, calls[1], n, 0)]
                calls[1:3] = longer or calls[1:3]
            with meanwhile(functools.partial(build_others, step, calls)):  # While its kernels compile.
                build(STEP, step, step_examples(decoder, calls, limits, "new"))
            return reasons[0] if reasons and wants_decode else None
        except CaptureError as error:
            reasons.append(_reason(error))
    raise Miss(reasons[-1])


def _reason(error: CaptureError) -> str:
    return str(error).partition(". Set preprocess_mode")[0]


@exact_float32()
def _checked_calls(decoder: Decoder, step: ModelStep, spare: int = 0) -> list[Call]:
    """Calls of `step`, with which it gave what the model gives with a cache of its own.

    Compiling then holds the engines to `step` on these: parts of a prompt, and decode steps. With `spare`
    they are only the decode steps, on buffers that have so many rows more, as in the token loop.
    """
    model, names, eager = decoder.model, decoder.names, functools.partial(run, decoder.model)
    calls: list[Call] = []

    def recorded(*args: Any) -> Any:
        calls.append(Call(args, {}).map(lambda t: t.clone(memory_format=torch.contiguous_format)))
        return step(*args)

    def with_spare_rows(tokens: Tensor, mask: Tensor, position: Tensor, *args: Any) -> Any:
        keys, values, position_ids, _, encoded = args
        if tokens.shape[1] > 1:
            return step(tokens, mask, position, *args)
        longer = [[functional.pad(one, (0,) * 7 + (spare,)) for one in some] for some in (keys, values)]
        mask = functional.pad(mask, (0, spare), value=1)
        result = recorded(tokens, mask, position, *longer, position_ids, None, encoded)
        for buffer, written in zip(keys + values, longer[0] + longer[1], strict=True):
            buffer.copy_(written[:-spare])
        return result

    ours = dataclasses.replace(decoder, step=with_spare_rows if spare else recorded, chunk=5 if spare else 3)
    for padded in (True, False):
        try:
            got = _results(model, names, ours, padded=padded)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise CaptureError(f"it does not run on a cache of buffers ({summary(error)})") from error
        expected = decoder.expected.get(padded) or _results(model, names, eager, padded=padded)
        if detail := _difference(got, expected):
            raise CaptureError(f"its results differ on a cache of buffers, as {detail}")
    return calls


def _conversation(
    model: Any,
    names: Keywords,
    forward: Callable[[dict[str, Any]], Any],
    padded: bool = True,
    positions: str | None = "from the mask",
) -> Iterator[tuple[Any, Any]]:
    """A prompt and two decode steps, as in `generate`: of a padded batch, or of one row with no mask."""
    generator = torch.Generator().manual_seed(0)
    batch, cache, device = 2 if padded else 1, new_cache(model), model.device
    tokens = random_tokens(model.config.get_text_config(decoder=True), (batch, 7), generator).to(device)
    mask = torch.ones_like(tokens)
    mask[1:, :2] = 0
    places = (mask if positions == "from the mask" else torch.ones_like(mask)).cumsum(1).sub(1).clamp(min=0)
    shared = {names.cache: cache, "use_cache": True, "return_dict": True}
    if names.has_encoder:
        shape = (batch, SOURCE_LENGTH, model.get_encoder().config.hidden_size)
        shared["encoder_outputs"] = (torch.randn(shape, generator=generator).to(device, model.dtype),)
        shared["attention_mask"] = mask.flip(1) if padded else None
    for first, last in ((0, 5), (5, 6), (6, 7)):
        given = {names.tokens: tokens[:, first:last], names.mask: mask[:, :last] if padded else None}
        if names.positions and positions:
            given[names.positions] = places[:, first:last]
        yield forward(shared | given), cache


def _results(model: Any, names: Keywords, forward: Callable[..., Any], **how: Any) -> list[list[Tensor]]:
    return _tensors(result for result, _ in _conversation(model, names, forward, **how))


def _tensors(results: Iterable[Any]) -> list[list[Tensor]]:
    """Each call's. What a model gives for padding is arbitrary, and left out."""
    return [[result[0][:, -3:], *flatten(result.to_tuple()[1:])[0]] for result in results]


def trials(decoder: Decoder, *, with_encoder: bool) -> list[list[Trial]]:
    """The engines' results beside the model's, for the step and for an encoder of text."""
    model, found = decoder.model, []
    with contextlib.suppress(Miss):  # Then `generate` runs the model itself too.
        both = (_results(model, decoder.names, one) for one in (decoder, functools.partial(run, model)))
        found.append([Trial(got, expected) for got, expected in zip(*both, strict=True)])
        if with_encoder and (inputs := token_examples(model)):
            got, expected = decoder.encode(dict(inputs)), Encoder(model.get_encoder())(inputs)
            found.append([Trial([got[0]], [expected[0]])])
    return found


def _difference(got: list[list[Tensor]], expected: list[list[Tensor]]) -> str | None:
    """Both sides ran in PyTorch, though not always in the same kernels."""
    floor = MARGIN * FLOORS[_PRECISIONS.get(expected[0][0].dtype, "fp32")]
    check = judge([Trial(*pair) for pair in zip(got, expected, strict=True)], floor)
    return check.detail if check.verdict == "mismatch" else None


def ignores_mask(encoder: nn.Module, inputs: dict[str, Tensor]) -> bool:
    """Whether it gives the same with no mask as with one that no op would take."""
    first = {name: tensor[:1] for name, tensor in inputs.items()}
    try:
        both = [flatten(Encoder(encoder)(first | more))[0] for more in ({}, {"attention_mask": object()})]
        torch.testing.assert_close(*both, rtol=0, atol=0)
    except Exception:
        return False
    return True


def build_encoder(model: Any, inputs: dict[str, Tensor], known: Signature | None, build: Build) -> None:
    """For any batch, for any length of text, and for any size of an axis on which `known` differs."""
    is_text = "input_ids" in inputs
    axes = []
    for index, tensor in enumerate(inputs.values()):
        old = known.tensors[index].shape if known else tensor.shape
        varies = (is_text or a != b for a, b in zip(old[1:], tensor.shape[1:], strict=False))
        axes.append(
            (
                "batch",
                *(f"size_{n}" if one else None for n, one in zip(tensor.shape[1:], varies, strict=False)),
            )
        )

    def first(count: int, tensor: Tensor) -> Tensor:
        return tensor[:count].detach().clone(memory_format=torch.contiguous_format)

    counts = (2, 1) if len(next(iter(inputs.values()))) > 1 else (1,)
    calls = [Call((inputs,), {}).map(functools.partial(first, count)) for count in counts]
    if is_text:
        calls.insert(1, calls[0].map(lambda tensor: tensor[:, :1].clone()))
    limits = _encoder_limits(model, inputs, known)
    build(ENCODER, Encoder(model.get_encoder()), ranged(calls, ["inputs"], axes, limits))


def _encoder_limits(model: Any, inputs: dict[str, Tensor], known: Signature | None) -> Limits:
    """For these inputs, and those that `known` takes. Its masks grow with the square of the length."""
    if (least := BOUNDED.get(model.device.type)) is None:
        return UNBOUNDED
    spans = {name: span.max for name, span in known.symbols.items()} if known else {}
    batch = max(least.batch, spans.pop("batch", 1), *(round_up(len(one)) for one in inputs.values()))
    lengths = (round_up(size) for one in inputs.values() for size in one.shape[1:])
    return least._replace(batch=batch, source=max(least.source // 2, *spans.values(), *lengths))
