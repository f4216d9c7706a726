"""Makes blocks from a checkpoint's tensors, and declares the state that they keep."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lanewise.core.kernels.ops import Matrix, Router
from lanewise.core.state.kinds import Kind, Pages, Ring, Trail
from lanewise.core.weights.blocks import decode
from lanewise.core.weights.cuts import Shard
from lanewise.core.weights.loading import Weights
from lanewise.core.weights.routed import ROUTER
from lanewise.core.weights.stacks import DOWNS, GATES, UPS
from lanewise.families.deepseek4.blocks import Attention, Block, Compression, Indexer, Mixer, Mixture
from lanewise.families.deepseek4.config import INDEXED, PLAIN, Config, Layer, overlap_of
from lanewise.families.deepseek4.dialects import BIAS
from lanewise.families.deepseek4.kernels.codecs import ROUNDINGS, Codec
from lanewise.families.deepseek4.kernels.interface import COPIES, Attending, Compressor, Head, Mixing

_COMPRESSOR, _INDEXER = "attn_compressor", "indexer_compressor"


class Builder:
    def __init__(self, weights: Weights, config: Config, rounded: bool, causal: bool = True) -> None:
        self._weights, self._config, self._causal = weights, config, causal
        size, still, ops = config.head_size, config.head_size - config.rotary.width, weights.ops
        if rounded and still % ROUNDINGS[8].group:
            raise weights.checkpoint.error(
                f"--cache-rounding needs whole groups, but {still} values of a head do not turn"
            )
        self._codec = Codec(size, still, 8) if rounded else Codec(size)
        self._index_codec = Codec(config.index_size, config.index_size, 4) if rounded else Codec(config.index_size)
        self._ones = torch.ones(size, device=ops.device)
        self._near = config.rotary.frequencies().to(ops.device)
        self._far = config.yarn.frequencies(config.far_rotary).to(ops.device)
        self._window = Ring(tuple(range(len(config.layers))), self._codec.width(ops.cache_type), config.window)
        self._kinds = {
            (_COMPRESSOR, INDEXED): self._compressed_kinds(INDEXED, self._codec),
            (_INDEXER, INDEXED): self._compressed_kinds(INDEXED, self._index_codec),
            (_COMPRESSOR, PLAIN): self._compressed_kinds(PLAIN, self._codec),
        }

    @property
    def state(self) -> tuple[Kind, ...]:
        return self._window, *(kind for kinds in self._kinds.values() for kind in kinds if kind.layers)

    def blocks(self, tables: Sequence[Tensor] = ()) -> tuple[Block, ...]:
        """`tables` are those of the first layers, which route by token."""
        return tuple(
            Block(
                self._mixer(own := self._weights.block(index), "hc_attn", "attn_norm"),
                self._attention(own, layer),
                self._mixer(own, "hc_ffn", "ffn_norm"),
                self._mixture(own, layer, tables[index] if layer.hashed else None),
            )
            for index, layer in enumerate(self._config.layers)
        )

    def closing_mixer(self) -> Mixer:
        return self._mixer(self._weights, "output_hc", "output_norm")

    def _compressed_kinds(self, ratio: int, codec: Codec) -> tuple[Trail, Pages]:
        """All of a pool but its last token may be committed."""
        layers = tuple(index for index, layer in enumerate(self._config.layers) if layer.ratio == ratio)
        overlap, width = overlap_of(ratio), codec.width(self._weights.ops.cache_type)
        return Trail(layers, 2 * overlap * codec.size, overlap * ratio - 1), Pages(layers, width, ratio)

    def _mixer(self, weights: Weights, name: str, norm: str) -> Mixer:
        scale, base = weights.floats(f"{name}_scale.weight"), weights.floats(f"{name}_base.weight")
        scales = torch.cat([own.expand(count) for own, count in zip(scale, (COPIES, COPIES, COPIES**2), strict=False)])
        with weights.ops.narrowing(None):
            fn = weights.matrix(f"{name}_fn.weight")
        return Mixer(
            fn, Mixing(scales, base, self._config.rounds, self._config.delta), weights.floats(f"{norm}.weight")
        )

    def _attention(self, weights: Weights, layer: Layer) -> Attention:
        config, frequencies, indexed = self._config, self._far if layer.ratio else self._near, layer.ratio == INDEXED
        key = Head(self._codec, frequencies, weights.floats("attn_kv_a_norm.weight"), config.eps)
        inputs = [["attn_q_a.weight"], ["attn_kv.weight"]]
        compression = indexer = None
        if layer.ratio:
            inputs += [[f"{_COMPRESSOR}_kv.weight", f"{_COMPRESSOR}_gate.weight"]]
            compression = self._compression(weights, _COMPRESSOR, layer.ratio, self._codec)
        if indexed:
            inputs += [[f"{_INDEXER}_kv.weight", f"{_INDEXER}_gate.weight"], ["indexer.proj.weight"]]
            keys = self._compression(weights, _INDEXER, INDEXED, self._index_codec)
            indexer = Indexer(keys, Head(self._index_codec, frequencies), config.index_count)
        groups, output_a = weights.checkpoint.held(config.groups), weights.stored("attn_output_a.weight")
        each_group = output_a.shard and Shard(config.group_rank)  # it is packed as an expert, which no cut divides
        return Attention(
            inputs=_in_parts(weights, inputs),
            q_a_norm=weights.floats("attn_q_a_norm.weight"),
            queries=weights.matrix("attn_q_b.weight", *["indexer.attn_q_b.weight"] * indexed),
            query=Head(Codec(config.head_size), frequencies, self._ones, config.eps),
            attending=Attending(key, weights.floats("attn_sinks.weight"), groups, self._causal),
            window=self._window,
            compression=compression,
            indexer=indexer,
            output_a=weights.ops.pack_experts(groups, groups, replace(output_a, shard=each_group)),
            output_b=weights.matrix("attn_output_b.weight"),
        )

    def _compression(self, weights: Weights, name: str, ratio: int, codec: Codec) -> Compression:
        head = Head(codec, self._far, weights.floats(f"{name}_norm.weight"), self._config.eps)
        return Compression(Compressor(weights.floats(f"{name}_ape.weight"), head), *self._kinds[name, ratio])

    def _mixture(self, weights: Weights, layer: Layer, table: Tensor | None) -> Mixture:
        config, stored = self._config, weights.stored(ROUTER)
        if layer.router_rows > layer.experts and decode(stored.take(slice(layer.experts, None))).any():
            raise weights.checkpoint.error(f"{weights.prefix}{ROUTER} routes to more than its {layer.experts} experts")
        with weights.ops.narrowing(None):
            logits = weights.ops.pack(stored.take(slice(layer.experts)))
        bias = weights.floats(BIAS)[: layer.experts] if weights.prefix + BIAS in weights.shapes else None
        return Mixture(
            logits=logits,
            router=Router(config.used, "sqrt_softplus", bias, config.routed_scale, table),
            gate_up=weights.experts(config.used, GATES, UPS),
            down=weights.experts(config.used, DOWNS),
            limit=layer.limit,
            shared_gate_up=weights.matrix("ffn_gate_shexp.weight", "ffn_up_shexp.weight"),
            shared_down=weights.matrix("ffn_down_shexp.weight"),
            shared_limit=layer.shared_limit,
        )


def _in_parts(weights: Weights, parts: Sequence[Sequence[str]]) -> Matrix:
    """A stack whose product splits into these runs of projections."""
    sizes = tuple(sum(weights.shapes[weights.prefix + name][0] for name in part) for part in parts)
    return replace(weights.matrix(*(name for part in parts for name in part)), sizes=sizes)
