"""Resolve what `inputs` means, and give each signature real calls that the model is known to accept."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from porosx.calls.assumptions import repeats, wraps_tensors
from porosx.calls.binding import Binder
from porosx.calls.inputs import generate
from porosx.calls.inputs.domain_check import DomainCheck, Trust
from porosx.calls.inputs.forms import LEAF_TYPES, InputForm, input_forms
from porosx.calls.inputs.spec import Input
from porosx.calls.signature import Call, Examples, Signature, argument_paths, is_unguardable
from porosx.calls.structure import flatten
from porosx.errors import InputError
from porosx.utils.compat import DisableTorchFunction

# An `Input` says that any values will do, so an op of unknown domain gets them: the harmless ones first.
_ATTEMPTS = ((2, Trust.FLOATS), (1, Trust.FLOATS), (0, Trust.FLOATS), (2, Trust.ALL))
_VARIED_ALONE = 3


def gather_examples(
    inputs: Any,
    binder: Binder,
    run: Callable[[Call], Any],
    place: Callable[[torch.Tensor], torch.Tensor],
    device: torch.device,
    *,
    is_dynamic: bool = False,
    float_dtype: torch.dtype = torch.float32,
) -> list[Examples]:
    """One group for each signature: the user's calls, one with other values, and the ends of the ranges.

    `run` calls the model and leaves its state as it was. `place` moves an example to where the model runs,
    and an `Input` is made on `device`. `Examples` that porosx has made itself stand as they are.
    """
    if isinstance(inputs, Examples):
        return [inputs]
    maker = _ExampleMaker(binder, run, place, device, float_dtype)
    form, calls = _resolve(input_forms(inputs, binder), maker)
    specs = [leaf for call in form.calls for leaf in flatten(tuple(call), (Input,))[0]]
    dynamic = is_dynamic or any(spec.is_dynamic for spec in specs)

    grouped: dict[Any, list[Call]] = {}
    for call in calls:
        tensors, structure = call.flatten()
        kinds = tuple((t.dtype, t.device, t.ndim if dynamic else t.shape) for t in tensors)
        grouped.setdefault((structure, kinds), []).append(call)
    groups = [Examples(Signature.of(alike, binder.names), alike) for alike in grouped.values()]
    if is_dynamic and not any(group.signature.symbols for group in groups):
        raise InputError(
            "is_dynamic is set, but no dimension varies; give examples of several shapes, as in "
            "[(largest,), (smallest,), (typical,)], or an Input with min_shape, opt_shape and max_shape"
        )
    given = [flatten(tuple(call), LEAF_TYPES) for call in form.calls]

    def repeated(group: Examples) -> tuple[tuple[int, ...], ...]:
        alike = (leaves for leaves, structure in given if structure == group.signature.structure)
        # One `Input` given twice stands for two tensors.
        return tuple(
            repeats([one if isinstance(one, torch.Tensor) else object() for one in leaves])
            for leaves in alike
        )

    return [Examples(one.signature, [*maker.probes(one), *one.calls], repeated(one)) for one in groups]


def with_static_optima(groups: list[Examples], binder: Binder) -> list[Examples]:
    """Before each dynamic group, one of just its optimum shape, for which an engine can be faster."""

    def optimum(group: Examples) -> Examples:
        signature = Signature.of(group.calls[-1:], binder.names)
        return Examples(signature, [call for call in group.calls if not signature.mismatch(*call.flatten())])

    return [
        one for group in groups for one in ([optimum(group), group] if group.signature.symbols else [group])
    ]


def concrete_calls(
    inputs: Any,
    binder: Binder,
    signatures: Sequence[Signature],
    device: torch.device,
    run: Callable[[Call], Any],
) -> list[Call]:
    """The calls that `inputs` stands for, given to a model that is already compiled for `signatures`.

    `run` calls the model, as for `gather_examples`. It is used only to try made-up values.
    """
    dtypes = (spec.dtype for signature in signatures for spec in signature.tensors)
    float_dtype = next((dtype for dtype in dtypes if dtype.is_floating_point), torch.float32)
    unchecked = _ExampleMaker(binder, lambda call: None, lambda tensor: tensor, device, float_dtype)
    forms, structures = input_forms(inputs, binder), {signature.structure for signature in signatures}
    fitting = (form for form in forms if unchecked.realise(form.calls[-1])[-1].flatten()[1] in structures)
    checked = _ExampleMaker(binder, run, lambda tensor: tensor, device, float_dtype)
    return [
        made
        for call in next(fitting, forms[0]).calls
        for made in (checked if _needs_values(call) else unchecked).realise(call)
    ]


def made_up(
    call: Call, signature: Signature, binder: Binder, device: torch.device, run: Callable[[Call], Any]
) -> Call:
    """Tensors that the model accepts for a call of `Input`s that is inside `signature`."""

    def placed(made: Call) -> Call:
        tensors = zip(made.flatten()[0], signature.tensors, strict=True)
        return Call.unflatten([tensor.to(spec.device) for tensor, spec in tensors], signature.structure)

    maker = _ExampleMaker(
        binder, lambda made: run(placed(made)), lambda tensor: tensor, device, torch.float32
    )
    return placed(maker.realise(call)[0])


def _needs_values(call: Call) -> bool:
    leaves = flatten(tuple(call), LEAF_TYPES)[0]
    return any(isinstance(leaf, Input) or (_is_dense(leaf) and generate.is_garbage(leaf)) for leaf in leaves)


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta or tensor.is_quantized)


def _resolve(candidates: list[InputForm], maker: _ExampleMaker) -> tuple[InputForm, list[Call]]:
    ran, errors = [], []
    for form in candidates:
        try:
            ran.append((form, [made for call in form.calls for made in maker.realise(call)]))
        except InputError as error:
            errors.append(error)
        # A tensor and a list of one tensor often both run, and `[x]` all but always means the tensor.
        if ran and len(form.calls) == 1 and len(form.calls[0].args) == 1 and len(ran) == 1:
            break
    if not ran:
        raise errors[0]
    if len(ran) > 1:  # Given a list, `x * 2` runs too, but only repeats it.
        ran = [(form, calls) for form, calls in ran if maker.computes(calls[-1])] or ran
    if len(ran) > 1:
        meanings = "; or ".join(form.meaning for form, _ in ran)
        raise InputError(f"the list given as inputs is ambiguous for {maker.binder}. It could be {meanings}")
    return ran[0]


class _ExampleMaker:
    def __init__(
        self,
        binder: Binder,
        run: Callable[[Call], Any],
        place: Callable[[torch.Tensor], torch.Tensor],
        device: torch.device,
        float_dtype: torch.dtype,
    ) -> None:
        self.binder = binder
        self._run = run
        self._place = place
        self._device = device
        self._float_dtype = float_dtype
        self._generator = torch.Generator().manual_seed(0)
        self._domains = DomainCheck()

    def realise(self, call: Call) -> list[Call]:
        """Private, dense copies of a call: one, or the smallest, largest and optimum of its ranges."""
        leaves, structure = flatten(tuple(call), LEAF_TYPES)
        for path, part in argument_paths(structure, self.binder.names):
            if is_unguardable(part):
                raise InputError(
                    f"{path} is a {type(part[1].value).__name__}, and porosx could not tell when it changes; "
                    "pass tensors, numbers, strings and None, in tuples, lists, dicts or dataclasses"
                )
        ranged = any(isinstance(leaf, Input) and leaf.is_dynamic for leaf in leaves)
        plan = _ATTEMPTS if _needs_values(call) else ((1, Trust.ALL),)
        made = []
        for end in (0, 2, 1) if ranged else (1,):
            attempts = (
                (Call.unflatten([self._tensor(leaf, end, limit) for leaf in leaves], structure), trust)
                for limit, trust in plan
            )
            made.append(self._first_accepted(attempts))
        return made

    def computes(self, call: Call) -> bool:
        """Whether the model returns any tensor that it was not given."""
        call = call.clone()
        given = {id(tensor) for tensor in call.flatten()[0]}
        return any(id(tensor) not in given for tensor in flatten(self._run(call))[0])

    def _tensor(self, leaf: torch.Tensor | Input, end: int, index_limit: int) -> torch.Tensor:
        if isinstance(leaf, Input):
            dtype = leaf.dtype or self._float_dtype
            return generate.fresh(leaf.shapes[end], dtype, self._generator, index_limit).to(self._device)
        if not _is_dense(leaf):
            raise InputError(
                "an example is sparse, nested, quantized or on the meta device; pass dense tensors"
            )
        if wraps_tensors(type(leaf)):
            raise InputError(
                f"an example is a {type(leaf).__name__}, which wraps tensors; pass a plain tensor"
            )
        with DisableTorchFunction():  # A graph is for plain tensors, and a subclass will be a miss.
            leaf = leaf.detach()
        tensor = self._place(leaf).clone(memory_format=torch.contiguous_format)
        if generate.is_garbage(tensor) and (tensor.is_floating_point() or index_limit <= 1):
            return generate.like(tensor, tensor.shape, self._generator, index_limit)
        return tensor

    def probes(self, group: Examples) -> list[Call]:
        """Generated calls: the ends of the ranges that no example has, and the optimum with other values."""
        signature = group.signature
        tensors = group.calls[-1].flatten()[0]
        given = [[tuple(t.shape) for t in call.flatten()[0]] for call in group.calls]
        ends = [[signature.shape_range(spec)[end] for spec in signature.tensors] for end in range(3)]
        found = []
        for shapes in [*(end for end in ends[::2] if end not in given), ends[1]]:
            # The model may refuse a shape in the range, or any values but the example's.
            for varied in self._variations(tensors, shapes):
                call = Call.unflatten(varied, signature.structure)
                if self._domains.passes(functools.partial(self._run, call.clone())):
                    found.append(call)
                    break
        return found

    def _variations(
        self, tensors: Sequence[torch.Tensor], shapes: Sequence[Sequence[int]]
    ) -> Iterator[list[torch.Tensor]]:
        """Ever more cautious: new values throughout, in the floats, in one large tensor, and in none."""
        every = list(range(len(tensors)))
        floats = [index for index in every if tensors[index].is_floating_point()]
        largest = sorted(every, key=lambda index: -tensors[index].numel())[:_VARIED_ALONE]
        plans = [(every, limit) for limit in generate.INDEX_LIMITS[: 1 if floats == every else 2]]
        for some in (floats, *([index] for index in largest), []):
            is_new = bool(some) or [tuple(tensor.shape) for tensor in tensors] != list(map(tuple, shapes))
            if is_new and all(some != tried for tried, _ in plans):
                plans.append((some, 2))
        for some, limit in plans:
            yield [
                generate.like(tensor, shape, self._generator, limit)
                if index in some
                else generate.resized(tensor, shape)
                for index, (tensor, shape) in enumerate(zip(tensors, shapes, strict=True))
            ]

    def _try(self, call: Call, trust: Trust) -> None:
        try:
            with self._domains.checking(trust):
                self._run(call.clone())
        except Exception:
            if self._domains.refused or trust is not Trust.ALL:
                raise
            self._run(call.clone())  # Some models do not run under a dispatch mode.

    def _first_accepted(self, attempts: Iterable[tuple[Call, Trust]]) -> Call:
        first: tuple[Call, Exception, str] | None = None
        for call, trust in attempts:
            try:
                self._try(call, trust)
                return call
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                first = first or (call, error, self._domains.reason(error))
        assert first is not None
        signature = Signature.of([first[0]], self.binder.names)
        given = ", ".join(f"{t.name}: {signature.describe(t)} on {t.device}" for t in signature.tensors)
        raise InputError(
            f"the model does not run on the example ({given}): {first[2]}. "
            f"Give inputs that its {self.binder} accepts, with the model's dtype and device"
        ) from first[1]
