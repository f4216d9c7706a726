"""DeepSeek-V4's settings, and the tensors that follow from them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from lanewise.core.kernels.ops import LARGEST_LIMIT
from lanewise.core.weights.checkpoint import Checkpoint, Shape
from lanewise.core.weights.cuts import FFN_CUTS, Cut, Cuts, Gather
from lanewise.core.weights.loading import EMBEDDING, OUTPUT, in_blocks
from lanewise.core.weights.rotary import Rotary, checked_width
from lanewise.core.weights.routed import ROUTER, Routed
from lanewise.core.weights.settings import Settings
from lanewise.core.weights.stacks import DOWNS
from lanewise.core.weights.yarn import Yarn
from lanewise.families.deepseek4.dialects import BIAS, keys_of, name_in
from lanewise.families.deepseek4.kernels.interface import COPIES, INDEX_SIZES, MOST_CHOSEN, SIZES

INDEXED, PLAIN = 4, 128  # the ratios of layers with an indexer and overlapping pools, and of those with neither

_USUAL_INDEX_SIZE = 128
_SQRT_SOFTPLUS = (4, "sqrtsoftplus")  # in a GGUF, and in a config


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
    index_size: int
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
        keys, own = checkpoint.settings, keys_of(checkpoint)
        size, index_size = keys.integer(own["head_size"]), keys.integer(own["index_size"], _USUAL_INDEX_SIZE)
        routed = Routed(*(keys.integer(own[name]) for name in ("experts", "used", "ffn_width"))).checked(keys)
        keys.expect(own["head_size"], *SIZES, feature="this head size")
        keys.expect(own["value_size"], size, feature="a value size other than the key size")
        keys.expect(own["kv_heads"], 1, feature="more than one key head")
        keys.expect(own["index_size"], *INDEX_SIZES, feature="this size of the indexer's heads")
        keys.expect(own["lanes"], COPIES, feature="this number of residual lanes")
        keys.expect(own["score"], *_SQRT_SOFTPLUS, feature="this score of experts")
        keys.expect(own["normalised"], True, feature="routing without normalised weights")
        keys.expect("query_pre_attn_scalar", size, feature="this scale of attention")
        keys.expect("topk_method", "noaux_tc", feature="this choice of experts")
        turned = checked_width(keys, keys.integer(own["turned"]), min(size, index_size))
        return cls(
            vocab=checkpoint.info(name_in(checkpoint, EMBEDDING)).rows,
            width=keys.integer(own["width"]),
            layers=_layers(checkpoint, routed.used),
            max_context=keys.integer(own["max_context"]),
            eps=keys.number(own["eps"]),
            heads=keys.integer(own["heads"]),
            head_size=size,
            query_rank=keys.integer(own["query_rank"]),
            groups=keys.integer(own["groups"]),
            group_rank=keys.integer(own["group_rank"]),
            window=keys.integer(own["window"]),
            index_heads=keys.integer(own["index_heads"]),
            index_size=index_size,
            index_count=keys.integer(own["index_count"]),
            rotary=Rotary(turned, keys.number(own["base"])),
            far_rotary=Rotary(turned, keys.number(own["far_base"])),
            yarn=_yarn(checkpoint),
            used=routed.used,
            ffn_width=routed.ffn_width,
            shared_width=routed.ffn_width * keys.integer(own["shared"], 1),
            routed_scale=keys.number(own["routed_scale"]),
            rounds=keys.integer(own["rounds"]),
            delta=keys.number(own["delta"]),
        )._checked(keys)

    def shapes(self) -> dict[str, Shape]:
        """Of all weights. The routing tables are not among them."""
        tables = dict.fromkeys((EMBEDDING, OUTPUT), (self.vocab, self.width))
        return tables | self.closing_shapes() | in_blocks(map(self.block_shapes, self.layers))

    def cuts(self) -> Cuts:
        """A rank takes some groups of query heads. All heads share one key, so every rank keeps the whole cache."""
        groups = Cut(self.groups)
        heads = dict.fromkeys(("attn_q_b.weight", "attn_sinks.weight", "attn_output_a.weight"), groups)
        return {**heads, "attn_output_b.weight": Gather(groups), **FFN_CUTS}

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
            shapes |= self._compressor_shapes("indexer_compressor", INDEXED, self.index_size)
            shapes["indexer.attn_q_b.weight"] = (self.index_heads * self.index_size, rank)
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


def expert_counts(checkpoint: Checkpoint, rename: Callable[[str], str], block: int, used: int) -> tuple[int, int]:
    """A block's experts, and its router's rows. The tensors say, since a pruned file's settings do not."""
    downs, router = (rename(f"blk.{block}.{name}") for name in (DOWNS, ROUTER))
    rows = checkpoint.info(router).rows
    if checkpoint.dialect == "hf":  # each expert has tensors of its own
        if rows < used:
            raise checkpoint.error(f"the tensor {router} routes to fewer than {used} experts")
        return rows, rows
    if len(stack := checkpoint.info(downs).shape) != 3 or stack[0] < used:
        raise checkpoint.error(f"the tensor {downs} is not a stack of at least {used} experts")
    return stack[0], max(rows, stack[0])


def _yarn(checkpoint: Checkpoint) -> Yarn:
    keys = checkpoint.settings
    if checkpoint.dialect == "gguf":
        keys.expect("rope.scaling.type", "yarn", feature="this rope scaling")
        return Yarn.from_gguf(keys)
    rope = keys.section("rope_scaling")
    for key in ("rope_type", "type"):
        rope.expect(key, "yarn", feature="this rope scaling")
    return Yarn.from_hf(rope)


def _layers(checkpoint: Checkpoint, used: int) -> tuple[Layer, ...]:
    """Lists may run on into a drafter's blocks. ds4 claims an MTP block that is neither counted nor there."""
    keys, own, rename = checkpoint.settings, keys_of(checkpoint), partial(name_in, checkpoint)
    count, hashed = keys.integer(own["layers"]), keys.integer(own["hashed"], least=0)
    ratios = keys.integers(own["ratios"])[:count]
    if len(ratios) < count or not {*ratios} <= {0, INDEXED, PLAIN}:
        raise keys.error(f"{own['ratios']} must give each of {count} layers 0, {INDEXED} or {PLAIN}")
    limits = _limits(keys, own["limit"], count)
    shared = limits if keys.get("swiglu_clamp_shexp") is None else _limits(keys, "swiglu_clamp_shexp", count)
    layers = tuple(
        Layer(ratio, index < hashed, *expert_counts(checkpoint, rename, index, used), limits[index], shared[index])
        for index, ratio in enumerate(ratios)
    )
    _check_pruning(Settings(checkpoint.name, checkpoint.metadata, "reap."), layers)
    return layers


def _check_pruning(keys: Settings, layers: tuple[Layer, ...]) -> None:
    """The experts that are left must be all that the file holds, numbered anew."""
    if keys.flag("enabled", False):
        keys.expect("layout", "ds4-compact-v1", feature="this layout of pruned experts")
        if keys.integers("layer.keep_count")[: len(layers)] != [layer.experts for layer in layers]:
            raise keys.error("reap.layer.keep_count does not give the number of experts that each layer holds")


def _limits(keys: Settings, key: str, count: int) -> list[float]:
    """One for each layer, or one for all."""
    values = keys.get(key) if isinstance(keys.get(key), list) else [keys.get(key)] * count
    if len(values) < count:
        raise keys.error(f"the setting {keys.prefix}{key} has {len(values)} values for {count} layers")
    limits = [Settings(keys.model, {keys.prefix + key: value}, keys.prefix).number(key) for value in values[:count]]
    if max(limits) > LARGEST_LIMIT:
        raise keys.error(f"the setting {keys.prefix}{key} must be at most {LARGEST_LIMIT:g}")
    return limits
