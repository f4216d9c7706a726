"""The rotary set-up of one kind of layer, full or sliding."""

from dataclasses import dataclass, replace

from lanewise.core.weights.rotary import Rotary, checked_width, scaling_of
from lanewise.core.weights.settings import Settings
from lanewise.core.weights.yarn import Yarn, magnitude_at


@dataclass(frozen=True)
class Rope:
    rotary: Rotary
    yarn: Yarn | None = None

    @classmethod
    def from_gguf(cls, keys: Settings, head_size: int, slides: bool) -> "Rope":
        """Scaling is for the full layers. Files hold 1 or the finished magnitude, so it follows from the stretch."""
        keys.expect("rope.scaling.type", "none", "yarn", feature="this rope scaling")
        keys.expect("rope.swa.scaling.factor", 0, 1, feature="rope scaling in the sliding layers")
        yarn, pattern = None, "rope.{}"
        if slides:
            pattern = "rope.{}_swa" if keys.get("rope.swa.freq_base") is None else "rope.swa.{}"  # which is Ollama's
        if keys.get("rope.scaling.type") == "yarn" and not slides:
            yarn = Yarn.from_gguf(keys)
            yarn = replace(yarn, magnitude=magnitude_at(yarn.stretch))
            for key in ("rope.scaling.yarn_attn_factor", "rope.scaling.attn_factor"):  # the second is Ollama's
                keys.expect_near(key, 1, yarn.magnitude, feature="this magnitude of YaRN")
        width = checked_width(keys, keys.integer(pattern.format("dimension_count"), head_size), head_size)
        return cls(Rotary(width, keys.number(pattern.format("freq_base"))), yarn)._checked(keys)

    @classmethod
    def from_hf(cls, config: Settings, head_size: int, slides: bool) -> "Rope":
        """A magnitude of 1 counts as none given, so that a model and its GGUF agree."""
        kind = "sliding_attention" if slides else "full_attention"
        rope, yarn = config.section("rope_parameters").section(kind), None
        if not rope.values:
            raise config.error(f"the setting rope_parameters.{kind} is missing")
        for key in ("rope_type", "type"):
            rope.expect(key, "default", "yarn", feature="this rope scaling")
        if scaling_of(rope) == "yarn" and (yarn := Yarn.from_hf(rope)).magnitude == 1:
            yarn = replace(yarn, magnitude=magnitude_at(yarn.stretch))
        width = checked_width(config, int(head_size * rope.number("partial_rotary_factor", 1.0)), head_size)
        return cls(Rotary(width, rope.number("rope_theta")), yarn)._checked(config)

    def _checked(self, settings: Settings) -> "Rope":
        if self.rotary.base <= 1:
            raise settings.error(f"its rotary base must be more than 1, not {self.rotary.base:g}")
        return self
