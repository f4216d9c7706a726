"""The settings and tensors that nearly every decoder has."""

from dataclasses import dataclass

from lanewise.core.weights.checkpoint import Checkpoint, Shape
from lanewise.core.weights.loading import EMBEDDING, HF_OUTPUT, OUTPUT
from lanewise.core.weights.settings import Settings

_FFN_KEYS = {False: "feed_forward_length", True: "expert_shared_feed_forward_length"}


@dataclass(frozen=True)
class Decoder:
    vocab: int
    width: int
    layers: int
    ffn_width: int  # in a mixture of experts, the shared expert's
    heads: int
    kv_heads: int
    head_size: int
    eps: float
    max_context: int
    tied: bool  # the embedding is also the output head

    @classmethod
    def from_gguf(
        cls,
        checkpoint: Checkpoint,
        mixture: bool = False,
        heads: int | None = None,
        scaled: bool = False,
        routed: bool = False,
    ) -> "Decoder":
        """Read a GGUF's settings. `heads` stands in for its count, where that differs by layer.

        With `scaled`, the caller applies the file's own scale of attention, which is otherwise refused. `routed`
        accepts experts without a shared one.
        """
        keys = checkpoint.settings
        if not (mixture or routed):
            keys.expect("expert_count", 0, feature="a mixture of experts")
        width, heads = keys.integer("embedding_length"), heads or keys.integer("attention.head_count")
        head_size = keys.integer("attention.key_length", width // heads)
        keys.expect("attention.value_length", head_size, feature="a value size other than the key size")
        if not scaled:
            keys.expect_near("attention.scale", 0, max(head_size, 1) ** -0.5, feature="this scale of attention")
        return cls(
            vocab=checkpoint.info(EMBEDDING).rows,
            width=width,
            layers=keys.integer("block_count") - keys.integer("nextn_predict_layers", 0, least=0),
            ffn_width=keys.integer(_FFN_KEYS[mixture]),
            heads=heads,
            kv_heads=keys.integer("attention.head_count_kv", heads),
            head_size=head_size,
            eps=keys.number("attention.layer_norm_rms_epsilon"),
            max_context=keys.integer("context_length"),
            tied=OUTPUT not in checkpoint.tensors,
        ).checked(checkpoint)

    @classmethod
    def from_hf(
        cls, checkpoint: Checkpoint, config: Settings, mixture: bool = False, scaled: bool = False, plain: bool = False
    ) -> "Decoder":
        """The same from a config.json. `config` is the whole of it, or its text section.

        The `plain` decoder reads the activation and the biases for itself.
        """
        if not plain:
            config.expect("hidden_act", "silu", "swish", feature="this activation")
            config.expect("attention_bias", False, feature="a bias in attention")
            config.expect("mlp_bias", False, feature="a bias in the feed-forward network")
        width, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
        head_size = config.integer("head_dim", width // heads)
        if not scaled:
            for key in ("attention_multiplier", "attention_scale", "softmax_scale"):
                config.expect_near(key, max(head_size, 1) ** -0.5, feature="this scale of attention")
            config.expect("query_pre_attn_scalar", head_size, feature="this scale of attention")
        may_tie = any(level.flag("tie_word_embeddings", False) for level in (config, checkpoint.settings))
        return cls(
            vocab=config.integer("vocab_size"),
            width=width,
            layers=config.integer("num_hidden_layers"),
            ffn_width=config.integer("shared_expert_intermediate_size" if mixture else "intermediate_size"),
            heads=heads,
            kv_heads=config.integer("num_key_value_heads", heads),
            head_size=head_size,
            eps=config.number("rms_norm_eps", 1e-6),
            max_context=config.integer("max_position_embeddings"),
            tied=may_tie and not any(name.endswith(HF_OUTPUT) for name in checkpoint.tensors),
        ).checked(checkpoint)

    def gguf_settings(self, mixture: bool = False) -> dict[str, object]:
        """The keys that `from_gguf` reads, without their prefix."""
        return {
            "block_count": self.layers,
            "context_length": self.max_context,
            "embedding_length": self.width,
            _FFN_KEYS[mixture]: self.ffn_width,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.layer_norm_rms_epsilon": self.eps,
        }

    @property
    def cache_width(self) -> int:
        """A token's keys and values in one layer."""
        return 2 * self.kv_heads * self.head_size

    def cache_width_in(self, checkpoint: Checkpoint) -> int:
        """The same on the rank that reads this checkpoint."""
        return 2 * checkpoint.held(self.kv_heads) * self.head_size

    def outer_shapes(self) -> dict[str, Shape]:
        """The tensors before and after the blocks."""
        table = (self.vocab, self.width)
        return {EMBEDDING: table, "output_norm.weight": (self.width,)} | ({} if self.tied else {OUTPUT: table})

    def attention_shapes(self) -> dict[str, Shape]:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        return {
            "attn_q.weight": (queries, self.width),
            "attn_k.weight": (keys, self.width),
            "attn_v.weight": (keys, self.width),
            "attn_output.weight": (self.width, queries),
        }

    def ffn_shapes(self, suffix: str = "") -> dict[str, Shape]:
        up = (self.ffn_width, self.width)
        return {f"ffn_gate{suffix}.weight": up, f"ffn_up{suffix}.weight": up, f"ffn_down{suffix}.weight": up[::-1]}

    def checked(self, checkpoint: Checkpoint) -> "Decoder":
        if not 0 < self.layers <= len(checkpoint.tensors):  # before anything is sized by it
            raise checkpoint.error(f"it claims {self.layers:,} layers, but holds {len(checkpoint.tensors)} tensors")
        if self.heads % self.kv_heads:
            raise checkpoint.error(f"{self.heads} query heads cannot share {self.kv_heads} key heads evenly")
        if not self.vocab:
            raise checkpoint.error("its embedding has no rows")
        return self
