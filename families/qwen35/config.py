"""A Qwen3.5's settings, and the tensors that they call for."""

from dataclasses import dataclass, replace

from lanewise.core.weights.checkpoint import Checkpoint, Shape
from lanewise.core.weights.cuts import FFN_CUTS, Cut, Cuts, Gather, attention_cuts
from lanewise.core.weights.decoder import Decoder
from lanewise.core.weights.loading import in_blocks
from lanewise.core.weights.rotary import Rotary, rope_section
from lanewise.core.weights.routed import Routed
from lanewise.core.weights.settings import Settings

SHARED_GATE = "ffn_gate_inp_shexp.weight"

_KV_HEADS = "attention.head_count_kv"
_SECTIONS = (11, 11, 10)


@dataclass(frozen=True)
class Config:
    decoder: Decoder
    rotary: Rotary
    recurrent: tuple[bool, ...]  # for each block: Gated DeltaNet, or else attention
    key_heads: int
    value_heads: int
    state_size: int  # of DeltaNet's key and value heads alike
    taps: int  # of the convolution
    routed: Routed | None  # None in a dense model
    sections: tuple[int, ...] = _SECTIONS  # the rotated pairs that follow an image's time, height and width

    @classmethod
    def from_gguf(cls, checkpoint: Checkpoint) -> "Config":
        keys = checkpoint.settings
        mixture, counts = checkpoint.architecture == "qwen35moe", _kv_head_counts(keys)
        if counts:
            checkpoint = replace(checkpoint, metadata={**checkpoint.metadata, keys.prefix + _KV_HEADS: max(counts)})
        decoder = Decoder.from_gguf(checkpoint, mixture)
        if 0 in counts:
            recurrent = tuple(not count for count in counts[: decoder.layers])
        elif keys.get("attention.recurrent_layers") is None:
            recurrent = _by_interval(keys, decoder.layers)
        else:
            flags = keys.choices("attention.recurrent_layers", keys.integer("block_count"), True, False)
            recurrent = tuple(map(bool, flags[: decoder.layers]))
        return cls(
            decoder,
            Rotary.from_gguf(keys, decoder.head_size),
            recurrent,
            key_heads=keys.integer("ssm.group_count"),
            value_heads=keys.integer("ssm.time_step_rank"),
            state_size=keys.integer("ssm.state_size"),
            taps=keys.integer("ssm.conv_kernel", least=2),
            routed=Routed.from_gguf(keys) if mixture else None,
            sections=_sections(keys, "rope.dimension_sections"),
        )._checked(keys)

    @classmethod
    def from_hf(cls, checkpoint: Checkpoint) -> "Config":
        config = checkpoint.settings
        if config.get("text_config") is not None:
            config = config.section("text_config")
        config.expect("attn_output_gate", True, feature="attention without its gate")
        mixture = checkpoint.architecture.startswith("qwen3_5_moe")
        decoder = Decoder.from_hf(checkpoint, config, mixture)
        if config.get("layer_types") is None:
            recurrent = _by_interval(config, decoder.layers)
        else:
            kinds = config.choices("layer_types", decoder.layers, "linear_attention", "full_attention")
            recurrent = tuple(kind == "linear_attention" for kind in kinds)
        state_size = config.integer("linear_key_head_dim")
        config.expect("linear_value_head_dim", state_size, feature="a value size other than the key size")
        return cls(
            decoder,
            Rotary.from_hf(config, decoder.head_size, default_share=0.25),
            recurrent,
            key_heads=config.integer("linear_num_key_heads"),
            value_heads=config.integer("linear_num_value_heads"),
            state_size=state_size,
            taps=config.integer("linear_conv_kernel_dim", least=2),
            routed=Routed.from_hf(config) if mixture else None,
            sections=_sections(rope_section(config), "mrope_section"),
        )._checked(config)

    @property
    def channels(self) -> int:
        return (2 * self.key_heads + self.value_heads) * self.state_size

    def shapes(self) -> dict[str, Shape]:
        return self.decoder.outer_shapes() | in_blocks(map(self._block_shapes, self.recurrent))

    def cuts(self) -> Cuts:
        """A rank takes some of DeltaNet's key heads with their value heads, which lie in several runs."""
        values = Cut(self.key_heads, runs=self.value_heads // self.key_heads)
        return {
            **attention_cuts(self.decoder.kv_heads),
            **dict.fromkeys(("attn_qkv.weight", "ssm_conv1d.weight"), replace(values, runs=2 + values.runs)),
            **dict.fromkeys(("ssm_alpha.weight", "ssm_beta.weight"), replace(values, padded=True)),
            **dict.fromkeys(("attn_gate.weight", "ssm_a", "ssm_dt.bias"), values),
            "ssm_out.weight": Gather(values),
            **FFN_CUTS,
        }

    def mtp_shapes(self) -> dict[str, Shape]:
        """The MTP head is one more attention block, with a way in and a final norm."""
        width = self.decoder.width
        shapes = self._block_shapes(recurrent=False) | {"nextn.eh_proj.weight": (width, 2 * width)}
        shapes |= {f"nextn.{norm}.weight": (width,) for norm in ("enorm", "hnorm", "shared_head_norm")}
        return {f"blk.{self.decoder.layers}.{name}": shape for name, shape in shapes.items()}

    def _block_shapes(self, recurrent: bool) -> dict[str, Shape]:
        decoder = self.decoder
        width, values = decoder.width, self.value_heads * self.state_size
        common = self._ffn_shapes() | {"attn_norm.weight": (width,), "post_attention_norm.weight": (width,)}
        delta_net: dict[str, Shape] = {
            "attn_qkv.weight": (self.channels, width),
            "attn_gate.weight": (values, width),
            "ssm_alpha.weight": (self.value_heads, width),
            "ssm_beta.weight": (self.value_heads, width),
            "ssm_conv1d.weight": (self.channels, self.taps),
            "ssm_a": (self.value_heads,),
            "ssm_dt.bias": (self.value_heads,),
            "ssm_norm.weight": (self.state_size,),
            "ssm_out.weight": (width, values),
        }
        attention = decoder.attention_shapes() | {
            "attn_q.weight": (2 * decoder.heads * decoder.head_size, width),  # queries and their gates
            "attn_q_norm.weight": (decoder.head_size,),
            "attn_k_norm.weight": (decoder.head_size,),
        }
        return common | (delta_net if recurrent else attention)

    def _ffn_shapes(self) -> dict[str, Shape]:
        if self.routed is None:
            return self.decoder.ffn_shapes()
        width = self.decoder.width
        return self.routed.shapes(width) | self.decoder.ffn_shapes("_shexp") | {SHARED_GATE: (1, width)}

    def _checked(self, settings: Settings) -> "Config":
        if self.value_heads % self.key_heads:
            raise settings.error(f"{self.value_heads} value heads cannot share {self.key_heads} key heads evenly")
        if self.state_size < 16 or self.state_size.bit_count() != 1:
            raise settings.error(f"DeltaNet heads of {self.state_size} are not supported, only powers of two from 16")
        if all(self.recurrent) or not any(self.recurrent):
            raise settings.error("a model without both DeltaNet and attention blocks is not supported")
        return self


def _kv_head_counts(keys: Settings) -> list[int]:
    """Ollama lists them by block, with 0 for DeltaNet. Empty for any other file."""
    if not isinstance(keys.get(_KV_HEADS), list):
        return []
    return keys.choices(_KV_HEADS, keys.integer("block_count"), 0, max(keys.integers(_KV_HEADS), default=0))


def _sections(settings: Settings, key: str) -> tuple[int, ...]:
    """A GGUF has a fourth, which is 0."""
    if settings.get(key) is None:
        return _SECTIONS
    return tuple(min(max(count, 0), 1 << 16) for count in [*settings.integers(key), 0, 0, 0][:3])


def _by_interval(settings: Settings, layers: int) -> tuple[bool, ...]:
    interval = settings.integer("full_attention_interval", 4)
    return tuple((index + 1) % interval != 0 for index in range(layers))
