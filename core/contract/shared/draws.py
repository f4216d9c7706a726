"""The sampler. A result is a token, its logprob and the normaliser."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lanewise.core.contract.bounds import CALL, STEP, Expected, steps
from lanewise.core.contract.cases import Inputs, Rowwise
from lanewise.core.contract.registry import Control, Operation, kernel
from lanewise.core.contract.rigs import Rig
from lanewise.core.contract.values import Values
from lanewise.core.contract.verdicts import Gate
from lanewise.core.kernels import reference
from lanewise.core.kernels.ops import DrawTables, Ops
from lanewise.core.lanes.batch import Batch
from lanewise.core.lanes.sampler import Sampler
from lanewise.core.lanes.window import Window
from lanewise.core.memory.pool import Allocation
from lanewise.core.messages.request import Sampling
from lanewise.core.state.limits import Limits

# Row s is the stream in slot s, at position _FIRST + s.
_STREAMS = (
    Sampling(2**63 + 5),
    Sampling(1, temperature=0),
    Sampling(2, temperature=0.7, top_k=20, top_p=0.95),
    Sampling(3, top_k=1),
    Sampling(4, temperature=2, top_k=2500),
    Sampling(5, top_p=0.6),
    Sampling(6, top_p=0),
    Sampling(7, temperature=1.5, min_p=0.05),
    Sampling(8, temperature=0.1, repetition_penalty=1.5, presence_penalty=1, frequency_penalty=1, logit_bias={3: 2}),
)
_FIRST = 100
_CHUNK = 2048  # the most terms that either back end adds in one sum, before it adds those sums up


@dataclass(frozen=True)
class Draw(Rowwise):
    vocab: int

    sums = True

    def ways(self, rig: Rig) -> Sequence[int]:
        return (len(_STREAMS), 3) if rig.interpreted else (len(_STREAMS), 1, 2, 5)

    def make(self, values: Values) -> Inputs:
        logits = 2 * values.rows(self.vocab)
        if values.exact:  # the normaliser's sum is a count
            logits = torch.where(logits > -2, 0.0, -math.inf)
        if values.spoilt:
            logits[3] = -math.inf
        sampler, likeliest = Sampler(len(_STREAMS), self.vocab, values.device), logits[-1].topk(4).indices.tolist()
        for slot, sampling in enumerate(_STREAMS):
            sampler.open(slot, sampling, prompt=likeliest[:2])
            sampler.count(slot, likeliest[1:])
        slots = torch.arange(values.count, dtype=torch.int32, device=values.device)
        return Inputs((logits, slots), sampler.tables, values.exact)

    def launch(self, ops: Ops, tables: DrawTables, logits: Tensor, slots: Tensor) -> Tensor:
        rows = len(logits)
        batch = Batch(rows, rows, Limits(rows, 2 * _FIRST, 0, rows, 0, 0, rows), 0, ops.device)
        batch.fill([Window(Allocation(slot, 0, length=_FIRST + slot), [0], outputs=1) for slot in slots.tolist()])
        draws = ops.draw(logits, tables, batch.layout)
        return torch.stack([draws.tokens.float(), draws.logprobs, draws.normalisers], 1)

    def expected(self, rig: Rig, inputs: Inputs) -> Expected:
        logits = inputs.rows[0].double()
        normalisers = logits.logsumexp(1)
        tokens = [
            reference.draw(row, inputs.shared, slot, _FIRST + slot) if normalisers[slot].isfinite() else -1
            for slot, row in enumerate(logits)
        ]
        logprobs = logits[range(len(logits)), tokens] - normalisers
        sizes = logits.nan_to_num(0, 0, 0).abs().amax(1)
        terms = 0.0 if inputs.exact else min(self.vocab, _CHUNK) + self.vocab / 1024
        errors = steps(terms + 4 * sizes + 2 * CALL) + CALL * STEP * (sizes + math.log(self.vocab))
        values = torch.stack([logits.new_tensor(tokens), logprobs, normalisers], 1)
        return Expected(values, torch.stack([0 * errors, errors + STEP * logprobs.abs(), errors], 1), loose=True)


_GPU = "lanewise.core.kernels.gpu.draws"

DRAW = Operation(
    "draw",
    edges=[Draw(3000)],
    cpu=[
        kernel(
            "lanewise.core.kernels.cpu.sampler",
            "draw",
            Control(Gate.NON_FINITE, "draws from a broken row", "normaliser = -1,", "normaliser = 0,"),
        )
    ],
    gpu=[
        kernel(_GPU, "_score", Control(Gate.BOUND, "leaves out a chunk's peak", "tl.exp(x - peak)", "tl.exp(x)")),
        kernel(
            "lanewise.core.kernels.gpu.thresholds",
            "find_bars",
            Control(Gate.BOUND, "ignores its filters", "bars + output, bar)", "bars + output, _LOWEST)"),
        ),
        kernel(_GPU, "_race", Control(Gate.ROWS, "hashes the row's place", "tl.load(positions + row)", "row")),
        kernel(
            _GPU, "_decide", Control(Gate.NON_FINITE, "draws from a broken row", "sound, token, -1", "sound, token, 0")
        ),
    ],
)
