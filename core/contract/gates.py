"""The six gates. Each returns if a case holds, and raises a `Breach` if not."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from lanewise.core.contract.bounds import Expected
from lanewise.core.contract.cases import Case, Inputs
from lanewise.core.contract.guards import Guard, Lender, bits, same_bytes
from lanewise.core.contract.rigs import Rig
from lanewise.core.contract.values import Diet
from lanewise.core.contract.verdicts import Breach, Gate

_POISONS = (0xFF, 0x00, 0x7B, 0xFE, 0x3C)  # as floats: NaN, zero, huge, hugely negative, ordinary
_GAP = 16  # keeps every stride's alignment, so that nothing is compiled again
_TILE_WAYS = 4  # ways enough to meet the different tiles


def non_finite(rig: Rig, case: Case) -> None:
    inputs, expected = _prepared(rig, case, Diet.NON_FINITE)
    for way, got, wanted, errors in _compared(rig, case, inputs, expected, case.ways(rig)[:_TILE_WAYS]):
        same_class = ~got.isfinite() if expected.loose else (got == wanted) | (got.isnan() & wanted.isnan())
        near = got.isfinite() & ~((got - wanted).abs() > errors)  # a bound that a planted value reached is void
        _require(torch.where(wanted.isfinite(), near, same_class), way, got, wanted, errors)


def memory(rig: Rig, case: Case) -> None:
    """Each run has its own poison, so an output that is unwritten, or that reads past an input, differs among them."""
    inputs, _ = _prepared(rig, case, Diet.RANDOM)
    for way in case.ways(rig)[-1:] if rig.interpreted else case.ways(rig)[:_TILE_WAYS]:
        first = None
        for run, poison in enumerate(_POISONS):
            with (guard := Guard(poison, gap=run % 2 * _GAP)):
                got = case.run(rig, inputs, way, guard).values
            guard.check()
            if not same_bytes(got, first := got if first is None else first):
                raise Breach(f"at {way} rows, run {run + 1} differs from the first: an output is unwritten or unstable")


def bound(rig: Rig, case: Case, diet: Diet = Diet.RANDOM) -> None:
    inputs, expected = _prepared(rig, case, diet)
    if not expected.errors.isfinite().all():
        raise ValueError("the case's bound is not finite")
    for way, got, wanted, errors in _compared(rig, case, inputs, expected, case.ways(rig)):
        _require((got - wanted).abs() <= errors, way, got, wanted, errors)


def sums(rig: Rig, case: Case) -> None:
    bound(rig, case, Diet.EXACT)


def rows(rig: Rig, case: Case) -> None:
    inputs, _ = _prepared(rig, case, Diet.RANDOM)
    first, *others = case.ways(rig)
    together = case.run(rig, inputs, first, Lender()).values
    for way in others:
        picked, got = case.run(rig, inputs, way, Lender())
        if changed := int((bits(got) != bits(together[picked])).any(1).sum()):
            raise Breach(f"{changed} of {len(got)} rows have other bits at {way} rows than at {first}")


def limits(rig: Rig, case: Case) -> None:
    from lanewise.core.contract.binaries import check_launches

    check_launches(rig, case)


GATES: dict[Gate, Callable[[Rig, Case], None]] = {
    Gate.NON_FINITE: non_finite,
    Gate.MEMORY: memory,
    Gate.BOUND: bound,
    Gate.SUMS: sums,
    Gate.ROWS: rows,
    Gate.LIMITS: limits,
}


@lru_cache(maxsize=2)
def _prepared(rig: Rig, case: Case, diet: Diet) -> tuple[Inputs, Expected]:
    inputs = case.inputs(rig, diet)
    expected = case.expected(rig, inputs)
    rig.settle()
    return inputs, expected


def _compared(
    rig: Rig, case: Case, inputs: Inputs, expected: Expected, ways: Sequence[int]
) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
    """For each way: its results, the reference's, and their bounds."""
    columns = slice(expected.values.shape[1]) if expected.columns is None else expected.columns
    for way in ways:
        picked, got = case.run(rig, inputs, way, Lender())
        yield way, got[:, columns].double(), expected.values[picked], expected.errors[picked]


def _require(held: Tensor, way: int, got: Tensor, wanted: Tensor, errors: Tensor) -> None:
    if not held.all():
        at = divmod(int(held.flatten().int().argmin()), held.shape[1])
        raise Breach(
            f"at {way} rows, {int((~held).sum())} of {held.numel()} results miss: "
            f"{at} is {got[at]:.9g}, not {wanted[at]:.9g} within {errors[at]:.2g}"
        )
