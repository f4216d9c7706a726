"""Builds a plain decoder from a checkpoint."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lanewise.core.kernels.ops import Attention, Matrix, Ops
from lanewise.core.model.plain.config import ROPE_DIVISORS, Config
from lanewise.core.model.plain.forward import Block, PlainDecoder
from lanewise.core.state.kinds import Pages, Ring, caches_for
from lanewise.core.weights.biases import with_bias
from lanewise.core.weights.checkpoint import Checkpoint, Shape
from lanewise.core.weights.cuts import FFN_CUTS, Cut, Gather, attention_cuts
from lanewise.core.weights.formats import Stored
from lanewise.core.weights.loading import EMBEDDING, OUTPUT, Weights, in_blocks
from lanewise.core.weights.rotary import Rotary
from lanewise.core.weights.yarn import Yarn

_POST_NORMS = {"attn_post_norm": "post_attention_norm.weight", "ffn_post_norm": "post_ffw_norm.weight"}


class PlainLoader:
    """Builds a plain decoder from a checkpoint. Tensors have a GGUF's names, whichever container they come from."""

    model: Callable[..., PlainDecoder] = PlainDecoder

    def __init__(self, config: Config) -> None:
        self.config, self._cache_width = config, config.decoder.cache_width

    @cached_property
    def caches(self) -> list[Pages | Ring]:
        """Each layer's. A window that covers the whole context never slides."""
        config, decoder = self.config, self.config.decoder
        sliding = [config.slides(index) and config.window < decoder.max_context for index in range(decoder.layers)]
        return caches_for(sliding, self._cache_width, config.window, decoder.head_size)

    def load(self, checkpoint: Checkpoint, ops: Ops) -> PlainDecoder:
        config, decoder, rotary = self.config, self.config.decoder, self.config.rotary
        if rotary.width != decoder.head_size:
            raise checkpoint.error(f"rope on part of a head ({rotary.width} of {decoder.head_size}) is not supported")
        if config.yarn and rotary.base <= 1:
            raise checkpoint.error(f"YaRN needs a rope base above 1, not {rotary.base:g}")
        weights = Weights.open(checkpoint, ops, self.shapes(), config.dialect, self.cuts())
        self._cache_width = decoder.cache_width_in(checkpoint)

        frequencies = (config.yarn.frequencies(rotary) if config.yarn else rotary.frequencies()).to(ops.device)
        if config.rope_divisors:
            frequencies /= weights.floats(ROPE_DIVISORS)
        sliding = config.sliding_rotary.frequencies().to(ops.device) if config.sliding_rotary else frequencies
        embedding, output = self.tables(weights)
        return self.model(
            ops=ops,
            embedding=embedding,
            output=output,
            blocks=tuple(
                self.block(weights.block(index), index, sliding if config.slides(index) else frequencies)
                for index in range(decoder.layers)
            ),
            output_norm=weights.floats("output_norm.weight"),
            state=tuple(dict.fromkeys(self.caches)),
            max_context=decoder.max_context,
            head_size=decoder.head_size,
            eps=decoder.eps,
            activation=config.activation,
            logit_cap=config.logit_cap,
        )

    def shapes(self) -> dict[str, Shape]:
        """Every tensor that the checkpoint must hold."""
        decoder, block = self.config.decoder, self.block_shapes()
        biased = [name for name in self.config.biased if f"{name}.weight" in block]
        block |= {f"{name}.bias": block[f"{name}.weight"][:-1] for name in biased}
        divisors = {ROPE_DIVISORS: (decoder.head_size // 2,)} if self.config.rope_divisors else {}
        return decoder.outer_shapes() | in_blocks([block] * decoder.layers) | divisors

    def block_shapes(self) -> dict[str, Shape]:
        """A block's tensors, without their biases."""
        config, decoder = self.config, self.config.decoder
        norms = ["attn_norm.weight", "ffn_norm.weight", *(_POST_NORMS.values() if config.post_norms else ())]
        shapes: dict[str, Shape] = dict.fromkeys(norms, (decoder.width,))
        shapes |= {f"attn_{part}_norm.weight": (decoder.head_size,) for part in "qk" if config.head_norms}
        shapes |= {"attn_sinks.weight": (decoder.heads,)} if config.sinks else {}
        return shapes | decoder.attention_shapes() | decoder.ffn_shapes()

    def cuts(self) -> dict[str, Cut | Gather]:
        """How a block's tensors are dealt to ranks. A bias goes with its matrix."""
        kv_heads = self.config.decoder.kv_heads
        cuts = attention_cuts(kv_heads) | {"attn_sinks.weight": Cut(kv_heads)} | FFN_CUTS
        return cuts | {f"{name}.bias": cut for name in self.config.biased if (cut := cuts.get(f"{name}.weight"))}

    def tables(self, weights: Weights) -> tuple[Matrix, Matrix]:
        """The embedding and the output head."""
        (embedding, output), scales = weights.embedding_and_output(), self.config.scales
        return embedding.times(scales.get(EMBEDDING, 1)), output.times(scales.get(OUTPUT, 1))

    def projection(self, weights: Weights, name: str) -> Stored:
        """One of a block's projections, before it is scaled and stacked with others."""
        return weights.stored(name)

    def stacked(self, weights: Weights, **factors: float) -> Matrix:
        """The named projections of one input, with their biases, each times its factor and its scale."""
        parts, biases = [], []
        for name, factor in factors.items():
            stored = self.projection(weights, f"{name}.weight")
            factor *= self.config.scales.get(f"{name}.weight", 1)
            parts.append(replace(stored, scale=stored.scale * factor))
            if name in self.config.biased:
                biases.append(weights.floats(f"{name}.bias") * factor)
            else:
                biases.append(torch.zeros(stored.rows, device=weights.ops.device))
        matrix = weights.ops.pack(*parts)
        return with_bias(matrix, torch.cat(biases)) if factors.keys() & self.config.biased else matrix

    def block(self, weights: Weights, index: int, frequencies: Tensor) -> Block:
        before = self.before_feed_forward(weights, index, frequencies)
        gate_up, down = self.stacked(weights, ffn_gate=1, ffn_up=1), self.stacked(weights, ffn_down=1)
        return Block(**before, ffn_gate_up=gate_up, ffn_down=down)

    def before_feed_forward(self, weights: Weights, index: int, frequencies: Tensor) -> dict[str, Any]:
        """A block's other fields. A rotation is linear, so what comes just before it can scale the scores."""
        config, decoder, turns = self.config, self.config.decoder, index not in self.config.no_rope
        stretched = turns and not (config.sliding_rotary and config.slides(index))
        k_factor = config.yarn.magnitude if config.yarn and stretched else 1.0
        q_factor = k_factor * (config.attention_scale * math.sqrt(decoder.head_size) or 1.0)
        sinks = weights.floats("attn_sinks.weight") if config.sinks else None
        attention = Attention(frequencies, sharpening=config.sharpening, cap=config.attention_cap, sinks=sinks)
        if config.head_norms:
            q_norm, k_norm = (weights.floats(f"attn_{part}_norm.weight") for part in "qk")
            attention = replace(attention, q_norm=q_norm * q_factor, k_norm=k_norm * k_factor, eps=decoder.eps)
            q_factor = k_factor = 1.0
        return {
            "attn_norm": weights.floats("attn_norm.weight"),
            "attn_qkv": self.stacked(weights, attn_q=q_factor, attn_k=k_factor, attn_v=1),
            "attention": attention if turns else attention.unturned(),
            "cache": self.caches[index],
            "attn_output": self.stacked(weights, attn_output=1),
            "ffn_norm": weights.floats("ffn_norm.weight"),
            **{own: weights.floats(name) for own, name in _POST_NORMS.items() if config.post_norms},
        }


def normed_attention(weights: Weights, rotary: Rotary, yarn: Yarn | None, eps: float, causal: bool = True) -> Attention:
    """The attention of a block whose heads have norms, for a family with a forward of its own."""
    q_norm, k_norm = (weights.floats(f"attn_{part}_norm.weight") for part in "qk")
    if yarn:
        q_norm[: rotary.width] *= yarn.magnitude
        k_norm[: rotary.width] *= yarn.magnitude
    frequencies = yarn.frequencies(rotary) if yarn else rotary.frequencies()
    return Attention(frequencies.to(weights.ops.device), q_norm, k_norm, eps, causal)
