"""The five ways in which files hold a DSpark. The loader is written for llama.cpp's names."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.loading import block_of, role
from lanewise.core.weights.settings import Settings
from lanewise.families.deepseek4.dialects import HF_BLOCK_NAMES, HF_OUTER_NAMES

MAIN_PROJ, MAIN_NORM = "fc.weight", "enc.output_norm.weight"
MARKOV_W1, MARKOV_W2, CONF_PROJ = "markov_w1.weight", "markov_w2.weight", "conf_proj.weight"

_BLOCK_SIZE, _NOISE_TOKEN = 5, 128_799  # where a file does not say


@dataclass(frozen=True)
class Form:
    stage: str  # what stands before a stage's number
    names: Mapping[str, str]  # of the tensors outside the stages, where they differ; {last} is the last stage
    taps_key: str
    block_key: str
    noise_key: str
    tap_shift: int = 0  # a file may name the layers whose inputs are tapped
    biased: bool = True  # its routers
    roles: Mapping[str, str] = field(default_factory=dict)  # the names within a stage, where they differ

    def stages(self, checkpoint: Checkpoint) -> int:
        count = 0
        while self.rename(f"blk.{count}.attn_q_a.weight", 0) in checkpoint.tensors:
            count += 1
        return count

    def rename(self, name: str, stages: int) -> str:
        if (stage := block_of(name)) is not None:
            return f"{self.stage}.{stage}.{self.roles.get(role(name), role(name))}"
        return self.names.get(name, name).format(last=stages - 1)

    def taps(self, checkpoint: Checkpoint) -> tuple[int, ...]:
        """From a list, or from a key for each."""
        keys = _holding(checkpoint, f"{self.taps_key}.0")
        taps: list[int] = []
        while keys.get(key := f"{self.taps_key}.{len(taps)}") is not None:
            taps.append(keys.integer(key, least=0))
        return tuple(
            tap - self.tap_shift for tap in taps or _holding(checkpoint, self.taps_key).integers(self.taps_key)
        )

    def block_size(self, checkpoint: Checkpoint) -> int:
        return _holding(checkpoint, self.block_key).integer(self.block_key, _BLOCK_SIZE)

    def noise_token(self, checkpoint: Checkpoint) -> int:
        return _holding(checkpoint, self.noise_key).integer(self.noise_key, _NOISE_TOKEN, least=0)


def _holding(checkpoint: Checkpoint, key: str) -> Settings:
    """A key may stand bare, or behind the file's architecture or the target's."""
    places = [Settings(checkpoint.name, checkpoint.metadata, prefix) for prefix in ("", "deepseek4.")]
    return next((keys for keys in (checkpoint.settings, *places) if keys.get(key) is not None), places[0])


def _as_trained(stage: str, main: str) -> dict[str, str]:
    last = f"{stage}.{{last}}"
    return {
        MAIN_PROJ: f"{main}.main_proj.weight",
        MAIN_NORM: f"{main}.main_norm.weight",
        "output_norm.weight": f"{last}.norm.weight",
        **{f"output_hc_{part}.weight": f"{last}.hc_head_{part}.weight" for part in ("fn", "base", "scale")},
        MARKOV_W1: f"{last}.markov_head.{MARKOV_W1}",
        MARKOV_W2: f"{last}.markov_head.{MARKOV_W2}",
        CONF_PROJ: f"{last}.confidence_head.proj.weight",
    }


_LUCEBOX_NAMES = {
    MAIN_PROJ: "dflash.fc.weight",
    MAIN_NORM: "dflash.hidden_norm.weight",
    MARKOV_W1: "dflash.dspark.markov.w1",
    MARKOV_W2: "dflash.dspark.markov.w2",
    CONF_PROJ: "dflash.dspark.confidence.weight",
}
_DSPARK_KEYS = ("dspark.target_layer_ids", "dspark.block_size", "dspark.noise_token_id")

_LLAMA_CPP = Form("blk", {}, "dflash.target_layers", "dflash.block_size", "tokenizer.ggml.mask_token_id", tap_shift=1)
_LUCEBOX = Form("blk", _LUCEBOX_NAMES, "dflash.capture_layer_ids", "dflash.block_size", "dflash.mask_token_id")
_DS4 = Form("mtp", _as_trained("mtp", "mtp.0"), *_DSPARK_KEYS)
PULSAR = Form("dspark", _as_trained("dspark", "dspark"), *_DSPARK_KEYS, biased=False)
_DEEPSEEK = Form(
    "mtp",
    _as_trained("mtp", "mtp.0") | {name: f"mtp.{{last}}.{own}" for name, own in HF_OUTER_NAMES.items()},
    "dspark_target_layer_ids",
    "dspark_block_size",
    "dspark_noise_token_id",
    roles=HF_BLOCK_NAMES,
)


def form_of(checkpoint: Checkpoint) -> Form | None:
    """By its tensors, since other families' drafters share an architecture with llama.cpp's."""
    for form in (_LLAMA_CPP, _LUCEBOX, _DS4, PULSAR, _DEEPSEEK):
        if (stages := form.stages(checkpoint)) and form.rename(MAIN_PROJ, stages) in checkpoint.tensors:
            return form
    return None
