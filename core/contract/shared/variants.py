"""What only some families ask of attention: sinks, a cap, normed values, sharpened queries and shared keys."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lanewise.core.contract.bounds import CALL, norm_steps, steps
from lanewise.core.contract.cases import Inputs
from lanewise.core.contract.registry import Control, Operation, kernel
from lanewise.core.contract.shared.attention import Attend
from lanewise.core.contract.shared.residuals import cap_error
from lanewise.core.contract.values import Values
from lanewise.core.contract.verdicts import Gate
from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Attention, Ops, Sharpening
from lanewise.core.state.kinds import Kind, Pools

_SHARPENING = Sharpening(0.5, 5)  # so that it shows in short streams


@dataclass(frozen=True)
class AttendVariant(Attend):
    sinks: bool = False
    cap: float = 0.0
    normed_values: bool = False
    sharpened: bool = False
    again: bool = False  # over keys and values that were written before

    sums = False

    def make(self, values: Values) -> Inputs:
        """Under a cap, an infinite score has a finite result but no bound. So only values get planted there."""
        inputs = super().make(values)
        q, k, v = inputs.rows
        attention = replace(
            inputs.shared,
            sinks=2 + values.normal(self.heads) if self.sinks else None,
            cap=self.cap,
            normed_values=self.normed_values,
            sharpening=_SHARPENING if self.sharpened else None,
        )
        return Inputs((q.nan_to_num(0, 0, 0), k.nan_to_num(0, 0, 0), v) if self.cap else (q, k, v), attention)

    def launch(
        self, ops: Ops, attention: Attention, pools: Pools, kinds: Sequence[Kind], layout: Layout, *qkv: Tensor
    ) -> Tensor:
        if not self.again:
            return super().launch(ops, attention, pools, kinds, layout, *qkv)
        (q, k, v), cache = qkv, pools[kinds[0], 0]
        ops.remember(k, v, attention, cache, layout)
        return ops.attend_again(q, self.kv_heads, attention, cache, layout)

    def _head_errors(self, turned: Tensor, attention: Attention, halves: bool) -> Tensor:
        return super()._head_errors(turned, attention, halves) + self.sharpened * turned.abs() * steps(CALL + 3.0)

    def _score_error(self, attention: Attention) -> float:
        return cap_error(self.cap) + (0 if attention.sinks is None else float(attention.sinks.abs().max()) * steps(2.0))

    def _value_errors(self, v: Tensor, halves: bool) -> Tensor:
        return v.abs() * steps(float(norm_steps(self.size))) if self.normed_values else torch.zeros_like(v)


_CPU, _GPU = "lanewise.core.kernels.cpu.attention", "lanewise.core.kernels.gpu.attention"

ATTEND_VARIANT = Operation(
    "attend_variant",
    edges=[
        AttendVariant(2, 1, 48, rotated=24, sinks=True, cap=2.0, normed_values=True, sharpened=True, again=True),
        AttendVariant(2, 1, 64, window=40, sinks=True),
        AttendVariant(2, 1, 512, normed=True, normed_values=True),
    ],
    dots=True,
    cpu=[
        kernel(_CPU, "_attend", Control(Gate.BOUND, "has one sink for all", "sinks[first_head + head]", "sinks[0]")),
        kernel(_CPU, "_rotate", Control(Gate.BOUND, "sharpens too soon", "// sharpening_span", "/ sharpening_span")),
    ],
    gpu=[
        kernel(_GPU, "_finish", Control(Gate.BOUND, "leaves sinks in base e", " * _LOG2_E, 1.0)", ", 1.0)")),
        kernel(_GPU, "_attend", Control(Gate.BOUND, "has twice the cap", "(scores, CAP)", "(scores, 2 * CAP)")),
        kernel(
            "lanewise.core.kernels.gpu.heads",
            "_prepare_heads",
            Control(Gate.BOUND, "leaves values as they are", "if NORMED_VALUES:", "if False:"),
        ),
    ],
)
