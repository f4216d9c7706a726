"""DeepSeek-V4's settings, and the tensors that follow from them. Every converter uses the same keys and names."""

from dataclasses import dataclass

from lanewise.core.kernels.ops import LARGEST_LIMIT
from lanewise.core.weights.checkpoint import Checkpoint, Shape
from lanewise.core.weights.loading import EMBEDDING, OUTPUT, in_blocks
from lanewise.core.weights.rotary import Rotary, checked_width
from lanewise.core.weights.routed import ROUTER, Routed
from lanewise.core.weights.settings import Settings
from lanewise.core.weights.stacks import DOWNS
from lanewise.core.weights.yarn import Yarn
from lanewise.families.deepseek4.kernels.interface import COPIES, MOST_CHOSEN, SIZES

INDEXED, PLAIN = 4, 128  # the ratios of layers with an indexer and overlapping pools, and of those with neither
INDEX_SIZE = 128
TABLE, BIAS = "ffn_gate_tid2eid.weight", "exp_probs_b.bias"

_SQRT_SOFTPLUS = 4


@dataclass(frozen=True)
class Layer:
    ratio: int  # tokens in a compressed block; 0 for none
    hashed: bool  # routes by a table of token ids
    experts: int
    router_rows: int  # a pruned file may pad its router
    limit: float  # of the routed experts' SwiGLU
    shared_limit: float


@dataclass(frozen=True)
class Config:
    vocab: int
    width: int
    layers: tuple[Layer, ...]
    max_context: int
    eps: float
    heads: int
    head_size: int
    query_rank: int
    groups: int
    group_rank: int
    window: int
    index_heads: int
    index_count: int  # blocks that the indexer keeps
    rotary: Rotary  # of the layers that compress nothing
    far_rotary: Rotary  # of the others
    yarn: Yarn
    used: int  # experts, by each token
    ffn_width: int
    shared_width: int
    routed_scale: float
    rounds: int  # of Sinkhorn's normalisation
    delta: float

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "Config":
        keys = checkpoint.settings
        size, routed = keys.integer("attention.key_length"), Routed.from_gguf(keys)
        keys.expect("attention.key_length", *SIZES, feature="this head size")
        keys.expect("attention.value_length", size, feature="a value size other than the key size")
        keys.expect("attention.head_count_kv", 1, feature="more than one key head")
        keys.expect("attention.indexer.key_length", INDEX_SIZE, feature="this size of the indexer's heads")
        keys.expect("hyper_connection.count", COPIES, feature="this number of residual lanes")
        keys.expect("expert_gating_func", _SQRT_SOFTPLUS, feature="this score of experts")
        keys.expect("expert_weights_norm", True, feature="routing without normalised weights")
        keys.expect("rope.scaling.type", "yarn", feature="this rope scaling")
        turned = checked_width(keys, keys.integer("rope.dimension_count"), INDEX_SIZE)
        return cls(
            vocab=checkpoint.info(EMBEDDING).rows,
            width=keys.integer("embedding_length"),
            layers=_layers(checkpoint, routed.used),
            max_context=keys.integer("context_length"),
            eps=keys.number("attention.layer_norm_rms_epsilon"),
            heads=keys.integer("attention.head_count"),
            head_size=size,
            query_rank=keys.integer("attention.q_lora_rank"),
            groups=keys.integer("attention.output_group_count"),
            group_rank=keys.integer("attention.output_lora_rank"),
            window=keys.integer("attention.sliding_window"),
            index_heads=keys.integer("attention.indexer.head_count"),
            index_count=keys.integer("attention.indexer.top_k"),
            rotary=Rotary(turned, keys.number("rope.freq_base")),
            far_rotary=Rotary(turned, keys.number("attention.compress_rope_freq_base")),
            yarn=Yarn.from_gguf(keys),
            used=routed.used,
            ffn_width=routed.ffn_width,
            shared_width=routed.ffn_width * keys.integer("expert_shared_count", 1),
            routed_scale=keys.number("expert_weights_scale"),
            rounds=keys.integer("hyper_connection.sinkhorn_iterations"),
            delta=keys.number("hyper_connection.epsilon"),
        )._checked(keys)

    def shapes(self) -> dict[str, Shape]:
        """Of all weights. The routing tables are not among them."""
        tables = dict.fromkeys((EMBEDDING, OUTPUT), (self.vocab, self.width))
        return tables | self.closing_shapes() | in_blocks(map(self.block_shapes, self.layers))

    def closing_shapes(self) -> dict[str, Shape]:
        return self._mixer_shapes("output_hc", COPIES, 1) | {"output_norm.weight": (self.width,)}

    def block_shapes(self, layer: Layer) -> dict[str, Shape]:
        width, rank, queries = self.width, self.query_rank, self.heads * self.head_size
        shapes: dict[str, Shape] = {
            **self._mixer_shapes("hc_attn", (2 + COPIES) * COPIES, 3),
            "attn_norm.weight": (width,),
            "attn_q_a.weight": (rank, width),
            "attn_q_a_norm.weight": (rank,),
            "attn_q_b.weight": (queries, rank),
            "attn_kv.weight": (self.head_size, width),
            "attn_kv_a_norm.weight": (self.head_size,),
            "attn_sinks.weight": (self.heads,),
            "attn_output_a.weight": (self.groups * self.group_rank, queries // self.groups),
            "attn_output_b.weight": (width, self.groups * self.group_rank),
            **self._mixer_shapes("hc_ffn", (2 + COPIES) * COPIES, 3),
            "ffn_norm.weight": (width,),
            **Routed(layer.experts, self.used, self.ffn_width).shapes(width),
            ROUTER: (layer.router_rows, width),
            "ffn_gate_shexp.weight": (self.shared_width, width),
            "ffn_up_shexp.weight": (self.shared_width, width),
            "ffn_down_shexp.weight": (width, self.shared_width),
        }
        if not layer.hashed:
            shapes[BIAS] = (layer.router_rows,)
        if layer.ratio:
            shapes |= self._compressor_shapes("attn_compressor", layer.ratio, self.head_size)
        if layer.ratio == INDEXED:
            shapes |= self._compressor_shapes("indexer_compressor", INDEXED, INDEX_SIZE)
            shapes["indexer.attn_q_b.weight"] = (self.index_heads * INDEX_SIZE, rank)
            shapes["indexer.proj.weight"] = (self.index_heads, width)
        return shapes

    def _mixer_shapes(self, name: str, logits: int, scales: int) -> dict[str, Shape]:
        shapes = {"fn": (logits, COPIES * self.width), "base": (logits,), "scale": (scales,)}
        return {f"{name}_{part}.weight": shape for part, shape in shapes.items()}

    def _compressor_shapes(self, name: str, ratio: int, size: int) -> dict[str, Shape]:
        width = size * overlap_of(ratio)
        shapes = {"kv": (width, self.width), "gate": (width, self.width), "ape": (ratio, width), "norm": (size,)}
        return {f"{name}_{part}.weight": shape for part, shape in shapes.items()}

    def _checked(self, keys: Settings) -> "Config":
        if self.heads % self.groups or (self.heads // self.groups).bit_count() != 1:
            raise keys.error(f"{self.heads} heads do not make {self.groups} groups of a power of two")
        if self.index_count > MOST_CHOSEN:
            raise keys.error(
                f"an indexer that keeps {self.index_count} blocks is not supported (at most {MOST_CHOSEN})"
            )
        if self.far_rotary.base <= 1:
            raise keys.error(f"YaRN needs a rope base above 1, not {self.far_rotary.base}")
        if not self.vocab:
            raise keys.error("its embedding has no rows")
        return self


def overlap_of(ratio: int) -> int:
    """How many blocks each token is pooled in."""
    return 2 if ratio == INDEXED else 1


def expert_counts(checkpoint: Checkpoint, prefix: str, used: int) -> tuple[int, int]:
    """A block's experts, and its router's rows. The tensors say, since a pruned file's settings do not."""
    stack, rows = checkpoint.info(prefix + DOWNS).shape, checkpoint.info(prefix + ROUTER).rows
    if len(stack) != 3 or stack[0] < used:
        raise checkpoint.error(f"the tensor {prefix}{DOWNS} is not a stack of at least {used} experts")
    return stack[0], max(rows, stack[0])


def _layers(checkpoint: Checkpoint, used: int) -> tuple[Layer, ...]:
    """Lists may run on into a drafter's blocks. ds4 claims an MTP block that is neither counted nor there."""
    keys = checkpoint.settings
    count, hashed = keys.integer("block_count"), keys.integer("hash_layer_count", least=0)
    ratios = keys.integers("attention.compress_ratios")[:count]
    if len(ratios) < count or not {*ratios} <= {0, INDEXED, PLAIN}:
        raise keys.error(f"attention.compress_ratios must give each of {count} layers 0, {INDEXED} or {PLAIN}")
    limits = _limits(keys, "swiglu_clamp_exp", count)
    shared = limits if keys.get("swiglu_clamp_shexp") is None else _limits(keys, "swiglu_clamp_shexp", count)
    return tuple(
        Layer(ratio, index < hashed, *expert_counts(checkpoint, f"blk.{index}.", used), limits[index], shared[index])
        for index, ratio in enumerate(ratios)
    )


def _limits(keys: Settings, key: str, count: int) -> list[float]:
    """One for each layer, or one for all."""
    values = keys.get(key) if isinstance(keys.get(key), list) else [keys.get(key)] * count
    if len(values) < count:
        raise keys.error(f"the setting {keys.prefix}{key} has {len(values)} values for {count} layers")
    limits = [Settings(keys.model, {keys.prefix + key: value}, keys.prefix).number(key) for value in values[:count]]
    if max(limits) > LARGEST_LIMIT:
        raise keys.error(f"the setting {keys.prefix}{key} must be at most {LARGEST_LIMIT:g}")
    return limits
