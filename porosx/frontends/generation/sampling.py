"""`Sampler`: from a step's logits to the next tokens, in work that a CUDA graph can replay."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from porosx.errors import EngineError
from porosx.frontends.generation.slots import Slot

_OVERWRITING: dict[type, Callable[[Any, int], bool]] = {
    transformers.MinLengthLogitsProcessor: lambda one, length: length < one.min_length,
    transformers.MinNewTokensLengthLogitsProcessor: (
        lambda one, length: length - one.prompt_length_to_skip < one.min_new_tokens
    ),
    transformers.SuppressTokensLogitsProcessor: lambda one, length: True,
    transformers.SuppressTokensAtBeginLogitsProcessor: lambda one, length: length == one.begin_index,
    transformers.ForcedBOSTokenLogitsProcessor: lambda one, length: length == 1,
    transformers.ForcedEOSTokenLogitsProcessor: lambda one, length: length == one.max_length - 1,
}
"""Processors that set some scores to constants, and the lengths at which they do."""
_RECORDABLE = (
    transformers.TemperatureLogitsWarper,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
    transformers.MinPLogitsWarper,
    transformers.RepetitionPenaltyLogitsProcessor,
    transformers.LogitNormalization,
)
"""Those that launch the same kernels at any length, and read at most which tokens have occurred."""


def _is_recordable(processor: Any) -> bool:
    plain = all(
        isinstance(value, int | float | None) for value in getattr(processor, "__dict__", {}).values()
    )
    return type(processor) in _RECORDABLE and plain and not getattr(processor, "prompt_ignore_length", 0)


class _Overwrite:
    """Successive processors as one table, which the host fills again when one of them starts or stops."""

    def __init__(self, processors: list[Any], values: Tensor, kept: Tensor) -> None:
        self._processors, self.values, self._kept = processors, values, kept
        self._active: list[bool] | None = None

    def update(self, sequences: Tensor, length: int) -> None:
        active = [_OVERWRITING[type(one)](one, length) for one in self._processors]
        if active != self._active:
            self._active, scores = active, torch.full_like(self.values, torch.nan)
            for processor in itertools.compress(self._processors, active):
                scores = processor(sequences[:1, :length], scores)
            self.values.copy_(scores)
            torch.ne(scores, scores, out=self._kept)

    def __call__(self, sequences: Tensor, scores: Tensor) -> Tensor:
        return torch.where(self._kept, scores, self.values)


@dataclasses.dataclass
class State:
    """What the step and the sampler hand each other, in a slot's memory."""

    logits: Tensor
    tokens: Tensor
    sequences: Tensor
    """Columns that are not filled yet repeat the first."""
    counters: Tensor
    """All that counts up by the token, so that one kernel does it. Each part is aligned to 16 bytes."""

    @property
    def position(self) -> Tensor:
        return self.counters[0]

    @property
    def length(self) -> Tensor:
        return self.counters[2:3]

    @property
    def position_ids(self) -> Tensor:
        return self.counters[4:, None]


class Sampler:
    """The arithmetic of transformers' loop, and its draws from the random generator."""

    def __init__(self, slot: Slot, processors: Any, criteria: Any, config: Any, like: Tensor) -> None:
        """`like` has the shape of the logits."""
        (batch, vocabulary), self._slot, self._processors = like.shape, slot, processors
        self.is_recorded = all(type(one) in _OVERWRITING or _is_recordable(one) for one in processors)
        self._stages: list[Callable[[Tensor, Tensor], Tensor]] = []
        self._overwrites: list[_Overwrite] = []
        settings: list[Any] = []
        groups = itertools.groupby(
            processors if self.is_recorded else (), lambda one: type(one) in _OVERWRITING
        )
        for index, (overwrites, group) in enumerate(groups):
            members = list(group)
            if overwrites:
                table = (slot.tensor(index, (1, vocabulary), dtype) for dtype in (torch.float32, torch.bool))
                self._overwrites.append(_Overwrite(members, *table))
            self._stages += self._overwrites[-1:] if overwrites else members
            settings.append(overwrites or tuple((type(one), *vars(one).values()) for one in members))

        def optional(wanted: Any, name: str, shape: Any, dtype: torch.dtype) -> Tensor | None:
            return slot.tensor(name, shape, dtype) if wanted else None

        ends = [one.eos_token_id for one in criteria if type(one) is transformers.EosTokenCriteria]
        pads = batch > 1 and any(hasattr(one, "eos_token_id") for one in criteria)
        scored = config.return_dict_in_generate and config.output_scores
        self.done = slot.tensor("done", (batch, 1), torch.bool).zero_()
        self.scores = optional(scored, "scores", like.shape, torch.float32)
        self.ends = {token for one in ends for token in one.flatten().tolist()}
        self._is_end = optional(ends and pads, "is_end", (vocabulary,), torch.bool)
        self._pad = optional(pads, "pad", (), torch.long)
        self._noise = optional(config.do_sample, "noise", like.shape, torch.float32)
        self._total = optional(config.do_sample, "total", (batch, 1), torch.float32)
        if self._is_end is not None:
            self._is_end.zero_()[[token for token in self.ends if 0 <= token < vocabulary]] = True
        if self._pad is not None:
            self._pad.copy_(config._pad_token_tensor.reshape(()))
        if self._total is not None:
            self._total.zero_()
        self._key = (*settings, bool(ends), pads, bool(scored), bool(config.do_sample), like.shape)
        self._draws: list[tuple[Tensor, Tensor]] = []
        """The generator's state before and after each of the last two."""

    def __call__(self, state: State, length: int) -> None:
        """Append a token to the `length` that each sequence has."""
        if not (self.is_recorded and length):
            scores = self._processors(state.sequences[:, :length].clone(), state.logits.clone())
            self._draw()
            return self._append(state, self._ranked(scores))
        for overwrite in self._overwrites:
            overwrite.update(state.sequences, length)
        self._draw()

        slot = self._slot
        return slot.run((self._key, state.sequences.shape), lambda: slot.record(lambda: self._work(state)))

    def _work(self, state: State) -> None:
        scores, stages = state.logits, self._stages
        last: _Overwrite | None = None
        if self._noise is None and self.scores is None and stages and isinstance(stages[-1], _Overwrite):
            stages, last = stages[:-1], self._overwrites[-1]
        for stage in stages:
            scores = stage(state.sequences, scores)
        scores = self._ranked(scores)
        if self._slot.records:
            with contextlib.suppress(ImportError, EngineError):  # A loaded module needs no Triton.
                return self._append_in_kernels(state, scores.contiguous(), last.values if last else None)
        return self._append(state, last(state.sequences, scores) if last else scores)

    def _ranked(self, scores: Tensor) -> Tensor:
        """What is largest at the token to choose."""
        if self.scores is not None:
            self.scores.copy_(scores)
        if self._noise is None or self._total is None:
            return scores
        ratios = scores.softmax(-1).div_(self._noise)  # As `torch.multinomial`, which a graph cannot hold.
        self._total += ratios[:, :1]
        return ratios

    def _append_in_kernels(self, state: State, scores: Tensor, overwrite: Tensor | None) -> None:
        from porosx.frontends.generation import argmax

        best = state.tokens.new_empty((len(scores), -(-scores.shape[1] // argmax.PART)))
        ends = (self.done, self._is_end, self._pad)
        argmax.run(argmax.launches(state, scores, overwrite, best, ends), scores.device)

    def _append(self, state: State, scores: Tensor) -> None:
        torch.argmax(scores, -1, keepdim=True, out=state.tokens)
        ended = None if self._is_end is None else self._is_end[state.tokens]
        if self._pad is not None:
            torch.where(self.done, self._pad, state.tokens, out=state.tokens)
        if ended is not None:
            self.done |= ended
        state.sequences.index_copy_(1, state.length, state.tokens)
        state.counters += 1

    @property
    def _generator(self) -> torch.Generator:
        device = self._slot.device
        return (
            torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        )

    def _draw(self) -> None:
        if self._noise is not None:
            before = self._generator.get_state()
            self._noise.exponential_()
            self._draws = [(before, self._generator.get_state())]

    def undo_draw(self) -> None:
        """For a step past the end, so that the next call draws what it would after transformers' loop."""
        for before, after in self._draws:
            if torch.equal(self._generator.get_state(), after):  # Or another thread has drawn since.
                self._generator.set_state(before)

    def check(self) -> None:
        """A softmax is NaN everywhere or nowhere, so the sum of its first column tells."""
        if self._total is not None and self._total.isnan().any():
            raise RuntimeError("probability tensor contains either `inf`, `nan` or element < 0")
