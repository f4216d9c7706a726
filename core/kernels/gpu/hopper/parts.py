"""Describes a matrix, and the start of the next, to a kernel."""

from collections.abc import Iterator, Sequence

from lanewise.core.kernels.gpu.hopper.jobs import MOST_AHEAD, MOST_PLANES, Ahead, Part
from lanewise.core.kernels.gpu.hopper.shares import segment_steps, segments_of
from lanewise.core.kernels.gpu.launch import cdiv
from lanewise.core.kernels.gpu.planes import STEP
from lanewise.core.kernels.ops import Matrix


def parts_of(weights: Matrix, strips: Sequence[int], programs: Sequence[int]) -> tuple[Part, ...]:
    """Each part has so many programs, of so many strips."""
    return tuple(
        Part(
            planes=tuple(plane.data_ptr() for plane in part.tensors[:MOST_PLANES]),
            first_output=sum(earlier.rows for earlier in weights.parts[:index]),
            outputs=part.rows,
            first_program=sum(programs[:index]),
            strips=strips[index],
            scale=part.scale,
        )
        for index, part in enumerate(weights.parts)
    )


def bytes_of(weights: Matrix) -> int:
    return sum(plane.nbytes for part in weights.parts for plane in part.tensors)


def starts_of(weights: Matrix | None, nbytes: int) -> tuple[Ahead, ...]:
    """About so many bytes that a matmul with these weights reads first: some steps of each segment, in every plane."""
    return tuple(_starts(weights, nbytes))[:MOST_AHEAD] if weights else ()


def _starts(weights: Matrix, nbytes: int) -> Iterator[Ahead]:
    steps, length, segments = cdiv(weights.columns, STEP.value), segment_steps(weights), segments_of(weights)
    count = min(round(nbytes * steps / segments / bytes_of(weights)), length)
    for plane in (plane for part in weights.parts for plane in part.tensors if count and plane.ndim == 4):
        tile_bytes = plane.nbytes // len(plane)
        step_bytes = tile_bytes // steps
        yield Ahead(plane.data_ptr(), len(plane), tile_bytes, segments, length * step_bytes, count * step_bytes)
