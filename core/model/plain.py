"""The plain decoder that most families share: pre-norm blocks of grouped-query attention and a SwiGLU network.

A family describes its model in a `Config`. Where that is not enough, it overrides a method of `PlainDecoder` to change
the forward, or of `PlainLoader` to change the weights.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from torch import Tensor

from lanewise.core.kernels.layout import Layout
from lanewise.core.kernels.ops import Attention, Matrix, Ops
from lanewise.core.model import Model
from lanewise.core.state.kinds import Pages, Pool, Pools, Ring, caches_for
from lanewise.core.weights.checkpoint import Checkpoint, Shape
from lanewise.core.weights.decoder import Decoder
from lanewise.core.weights.formats import Stored
from lanewise.core.weights.loading import (
    EMBEDDING,
    HF_NAMES,
    OUTPUT,
    Dialect,
    Weights,
    hf_renamer,
    in_blocks,
    unpermuted,
)
from lanewise.core.weights.rotary import Rotary, rope_section, scaling_of
from lanewise.core.weights.yarn import Yarn

ROPE_DIVISORS = "rope_freqs.weight"  # Llama 3's scaling, as a GGUF holds it

_HF = Dialect(hf_renamer("model.", HF_NAMES), ignored=("*.rotary_emb.inv_freq",))


@dataclass(frozen=True, eq=False)
class Block:
    attn_norm: Tensor
    attn_qkv: Matrix
    attention: Attention
    attn_output: Matrix
    ffn_norm: Tensor
    ffn_gate_up: Matrix
    ffn_down: Matrix


@dataclass(frozen=True, eq=False)
class PlainDecoder(Model):
    """The forward. `attend` and `feed_forward` each return the residual with their own result added."""

    blocks: Sequence[Block]
    output_norm: Tensor
    cache: Pages | Ring
    head_size: int
    eps: float

    def layer(self, index: int, x: Tensor, layout: Layout, pools: Pools) -> Tensor:
        block = self.blocks[index]
        return self.feed_forward(block, self.attend(block, x, layout, pools[self.cache, index]))

    def attend(self, block: Block, x: Tensor, layout: Layout, cache: Pool) -> Tensor:
        ops = self.ops
        qkv = ops.matmul(ops.norm(x, block.attn_norm, self.eps), block.attn_qkv)
        q, k, v = (part.view(len(part), -1, self.head_size) for part in qkv.split_with_sizes(block.attn_qkv.sizes, 1))
        mixed = ops.attend(q, k, v, block.attention, cache, layout)
        return ops.matmul(ops.operand(mixed), block.attn_output, residual=x)

    def feed_forward(self, block: Block, x: Tensor) -> Tensor:
        ops = self.ops
        gate, up = ops.matmul(ops.norm(x, block.ffn_norm, self.eps), block.ffn_gate_up).chunk(2, 1)
        return ops.matmul(ops.swiglu(gate, up), block.ffn_down, residual=x)

    def head(self, x: Tensor) -> Tensor:
        return self.ops.matmul(self.ops.norm(x, self.output_norm, self.eps), self.output)


@dataclass(frozen=True)
class Config:
    """What sets one plain decoder apart from another. `read` finds the first four fields, and a family the rest."""

    decoder: Decoder
    rotary: Rotary
    yarn: Yarn | None = None
    dialect: Dialect = Dialect()  # noqa: RUF009
    head_norms: bool = False  # an RMS norm on each query and key head
    window: int = 0  # tokens that attention sees; 0 for all
    no_rope: Collection[int] = ()  # the layers without positions
    rope_divisors: bool = False  # the file holds ROPE_DIVISORS
    scales: Mapping[str, float] = field(default_factory=dict)  # factors on matrices, by their names without a block

    @classmethod
    def read(
        cls,
        checkpoint: Checkpoint,
        *,
        permuted: bool = False,
        yarn: bool = False,
        scaled: bool = False,
        routed: bool = False,
        defaults: Mapping[str, Any] = {},
    ) -> Self:
        """The settings that every plain decoder has, from either container.

        `permuted` says that llama.cpp's converter moves the rows of Q and K, as it does a Llama's. `yarn` accepts that
        scaling, `scaled` a scale of attention that the family applies, and `routed` experts that it loads. `defaults`
        are what transformers assumes where a config.json is silent.
        """
        if checkpoint.dialect == "gguf":
            keys, decoder = checkpoint.settings, Decoder.from_gguf(checkpoint, scaled=scaled, routed=routed)
            rotary = Rotary.from_gguf(keys, decoder.head_size, yarn)
            stretch = Yarn.from_gguf(keys) if keys.get("rope.scaling.type") == "yarn" else None
            return cls(decoder, rotary, stretch, Dialect(fixes=unpermuted(decoder.head_size) if permuted else {}))
        checkpoint = replace(checkpoint, metadata={**defaults, **checkpoint.metadata})
        keys, rope = checkpoint.settings, rope_section(checkpoint.settings)
        if keys.get("sliding_window"):
            keys.expect("use_sliding_window", False, feature="a sliding window")
        decoder = Decoder.from_hf(checkpoint, keys, scaled=scaled)
        rotary = Rotary.from_hf(keys, decoder.head_size, yarn=yarn)
        return cls(decoder, rotary, Yarn.from_hf(rope) if scaling_of(rope) == "yarn" else None, _HF)


class PlainLoader:
    """Builds a plain decoder from a checkpoint. Tensors have a GGUF's names, whichever container they come from."""

    model: Callable[..., PlainDecoder] = PlainDecoder

    def __init__(self, config: Config) -> None:
        self.config = config

    def load(self, checkpoint: Checkpoint, ops: Ops) -> PlainDecoder:
        config, decoder, rotary = self.config, self.config.decoder, self.config.rotary
        if rotary.width != decoder.head_size:
            raise checkpoint.error(f"rope on part of a head ({rotary.width} of {decoder.head_size}) is not supported")
        if config.yarn and rotary.base <= 1:
            raise checkpoint.error(f"YaRN needs a rope base above 1, not {rotary.base:g}")
        weights = Weights.open(checkpoint, ops, self.shapes(), config.dialect)

        frequencies = (config.yarn.frequencies(rotary) if config.yarn else rotary.frequencies()).to(ops.device)
        if config.rope_divisors:
            frequencies /= weights.floats(ROPE_DIVISORS)
        slides = 0 < config.window < decoder.max_context
        cache, *_ = caches_for([slides] * decoder.layers, decoder.cache_width, config.window, decoder.head_size)
        embedding, output = self.tables(weights)
        return self.model(
            ops=ops,
            embedding=embedding,
            output=output,
            blocks=tuple(self.block(weights.block(index), index, frequencies) for index in cache.layers),
            output_norm=weights.floats("output_norm.weight"),
            cache=cache,
            state=(cache,),
            max_context=decoder.max_context,
            head_size=decoder.head_size,
            eps=decoder.eps,
        )

    def shapes(self) -> dict[str, Shape]:
        """Every tensor that the checkpoint must hold."""
        decoder = self.config.decoder
        divisors = {ROPE_DIVISORS: (decoder.head_size // 2,)} if self.config.rope_divisors else {}
        return decoder.outer_shapes() | in_blocks([self.block_shapes()] * decoder.layers) | divisors

    def block_shapes(self) -> dict[str, Shape]:
        decoder = self.config.decoder
        heads = [f"attn_{part}_norm.weight" for part in "qk" if self.config.head_norms]
        norms: dict[str, Shape] = {"attn_norm.weight": (decoder.width,), **dict.fromkeys(heads, (decoder.head_size,))}
        return norms | {"ffn_norm.weight": (decoder.width,)} | decoder.attention_shapes() | decoder.ffn_shapes()

    def tables(self, weights: Weights) -> tuple[Matrix, Matrix]:
        """The embedding and the output head."""
        (embedding, output), scales = weights.embedding_and_output(), self.config.scales
        return embedding.times(scales.get(EMBEDDING, 1)), output.times(scales.get(OUTPUT, 1))

    def projection(self, weights: Weights, name: str) -> Stored:
        """One of a block's projections, before it is stacked with others."""
        stored = weights.stored(name)
        return replace(stored, scale=stored.scale * self.config.scales.get(name, 1))

    def block(self, weights: Weights, index: int, frequencies: Tensor) -> Block:
        before = self.before_feed_forward(weights, index, frequencies)
        gate, up, down = (self.projection(weights, f"ffn_{name}.weight") for name in ("gate", "up", "down"))
        return Block(**before, ffn_gate_up=weights.ops.pack(gate, up), ffn_down=weights.ops.pack(down))

    def before_feed_forward(self, weights: Weights, index: int, frequencies: Tensor) -> dict[str, Any]:
        """A block's other fields. A rotation is linear, so what comes just before it can carry YaRN's magnitude."""
        config, turns = self.config, index not in self.config.no_rope
        magnitude = config.yarn.magnitude if config.yarn and turns else 1.0
        q, k, v, out = (self.projection(weights, f"attn_{name}.weight") for name in ("q", "k", "v", "output"))
        if config.head_norms:
            q_norm, k_norm = (weights.floats(f"attn_{part}_norm.weight") * magnitude for part in "qk")
            attention = Attention(frequencies, q_norm, k_norm, config.decoder.eps)
        else:
            q, k = (replace(stored, scale=stored.scale * magnitude) for stored in (q, k))
            attention = Attention(frequencies)
        return {
            "attn_norm": weights.floats("attn_norm.weight"),
            "attn_qkv": weights.ops.pack(q, k, v),
            "attention": attention if turns else attention.unturned(),
            "attn_output": weights.ops.pack(out),
            "ffn_norm": weights.floats("ffn_norm.weight"),
        }


def normed_attention(weights: Weights, rotary: Rotary, yarn: Yarn | None, eps: float, causal: bool = True) -> Attention:
    """The attention of a block whose heads have norms, for a family with a forward of its own."""
    q_norm, k_norm = (weights.floats(f"attn_{part}_norm.weight") for part in "qk")
    if yarn:
        q_norm[: rotary.width] *= yarn.magnitude
        k_norm[: rotary.width] *= yarn.magnitude
    frequencies = yarn.frequencies(rotary) if yarn else rotary.frequencies()
    return Attention(frequencies.to(weights.ops.device), q_norm, k_norm, eps, causal)
