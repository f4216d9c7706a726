"""Hopper's narrow matmul: how it is cut up, and which launches it spares."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

pytest.importorskip("triton")

from lanewise.core.kernels.gpu import GpuOps, nvrtc
from lanewise.core.kernels.gpu.hopper import narrow, readers
from lanewise.core.kernels.gpu.launch import Chip
from lanewise.core.kernels.gpu.tiles import pairs_in_a_tile
from lanewise.core.kernels.ops import Matrix, Router, Routes
from lanewise.core.weights.formats import Q4_K
from lanewise.core.weights.matrices import Packed
from lanewise.core.weights.synthetic import random_matrix


class ListingChip(Chip):
    """An H100 that only notes the names of its launches."""

    def __init__(self):
        super().__init__(90, 132, 227 << 10)
        self.names = []

    def _run(self, kernel, grid, args, options):
        self.names.append(kernel.fn.__name__)

    def _run_cuda(self, launch):
        self.names.append(launch.kernel.name)


@pytest.fixture
def h100():
    with patch.object(nvrtc, "available", return_value=True):
        yield GpuOps(torch.device("cpu"), ListingChip())


def test_an_h100_without_nvrtc_is_other_hardware_to_prefix_files_and_ranks(h100):
    with patch.object(nvrtc, "available", return_value=False):
        assert GpuOps(torch.device("cpu"), ListingChip()).hardware == f"{h100.hardware} without NVRTC"


def drawn(form, rows, columns):
    return random_matrix(form, rows, columns, torch.Generator().manual_seed(0))


@pytest.mark.parametrize("form", readers.READERS, ids=lambda form: form.name)
def test_every_plan_for_experts_fits_a_processor(h100, form):
    for count, used, outputs, columns in ((256, 8, 1024, 2048), (8, 8, 1024, 4096), (32, 4, 5760, 14_336)):
        weights = Matrix((Packed(form, outputs, columns, ()),), (outputs,))
        for rows in (1, 2, 8, 16, 48):
            groups = torch.empty(count, rows), torch.empty(1 + rows * used, 2)
            plan = narrow.plan_for_experts(h100.chip, weights, Routes(torch.empty(rows, used), None, groups))
            assert plan.shared_bytes <= h100.chip.shared_bytes
            assert plan.programs[0] * plan.strips * 16 >= outputs
            assert plan.input_bytes >= plan.rows * (256 + 16)  # a step of every row


def test_no_round_that_it_takes_has_tiles_of_more_than_16_pairs(h100):
    weights = h100.pack_experts(4, 2, drawn(Q4_K, 4 * 16, 256))
    for rows in range(1, 260):
        routes = h100.route(torch.zeros(rows, 4), Router(2), torch.zeros(rows, dtype=torch.int32))
        h100.expert_matmul(h100.operand(torch.zeros(rows, 256)), weights, routes)
        assert (h100.chip.names[-1] == "narrow_matmul") == (pairs_in_a_tile(h100.chip, rows) == 16)


@pytest.mark.parametrize("form", readers.READERS, ids=lambda form: form.name)
def test_experts_in_host_memory_are_left_to_triton(h100, form, monkeypatch):
    offered = []
    monkeypatch.setattr(h100.spill, "offer", lambda owner, planes, traffic: offered.extend(map(id, planes)))
    weights = h100.pack_experts(4, 2, drawn(form, 4 * 16, 256))
    (part,) = weights.parts
    moved = replace(part, tensors=tuple(each.to("meta") if id(each) in offered else each for each in part.tensors))
    routes = h100.route(torch.zeros(1, 4), Router(2), torch.zeros(1, dtype=torch.int32))
    for experts in (weights, replace(weights, parts=(moved,))):
        h100.expert_matmul(h100.operand(torch.zeros(1, 256)), experts, routes)
    assert [name for name in h100.chip.names if "matmul" in name] == ["narrow_matmul", "_matmul"]


@pytest.mark.parametrize(("rows", "launches"), [(8, ["narrow_matmul"]), (9, ["stream_matmul", "_add"])])
def test_a_few_rows_by_a_small_matrix_need_no_launch_to_add_its_segments(h100, rows, launches):
    h100.matmul(h100.operand(torch.zeros(rows, 2048)), h100.pack(drawn(Q4_K, 512, 2048)))
    assert h100.chip.names[1:] == launches
