"""What to load and how to run it: the flags of the commands, and the arguments of `Engine`."""

import math
import os
import re
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self, get_args

from lanewise.core.errors import SetupError

DEFAULT_BUDGET = 31  # with its root, a tree fills a round of 32 rows
DEFAULT_DISK_MIB = 16384
DEFAULT_MASTER_PORT = 29501
DEFAULT_THRESHOLD = 32000
DEFAULT_KEEP_RATIO = 0.05
MOST_RANKS = 64
CACHE_TYPES = ("f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "tq3_0")
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
SAMPLING_OPTIONS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)

_CHOICES: dict[str, tuple[object, ...]] = {
    "drafter_bits": (4, 8),
    "cache_type_k": CACHE_TYPES,
    "cache_type_v": CACHE_TYPES,
    "prefill_compression": ("off", "auto", "always"),
    "reasoning_effort": EFFORTS,
}
_KINDS: dict[object, tuple[tuple[type, ...], str]] = {  # by a field's type: what it takes, and that in words
    bool: ((int,), "True or False"),
    int: ((int,), "a whole number"),
    float: ((int, float), "a number"),
    str: ((str,), "text"),
}


@dataclass(frozen=True)
class Options:
    target: str | None = None  # a GGUF file, a safetensors file or folder, or a hub name
    synthetic: str | None = None  # instead of a target: random weights at a published model's shapes
    drafter: str | None = None
    device: str = "auto"
    context: int | None = None  # tokens of prompt plus reply; by default the model's own, or the most that fits
    parallel: int | None = None  # streams in flight; by default, as many as the device serves well
    no_drafts: bool = False
    synthetic_drafter: str | None = None
    budget: int = DEFAULT_BUDGET  # the most nodes in a drafter's tree
    drafter_bits: int | None = None
    drafter_window: int | None = None
    drafter_rope_base: float | None = None
    drafter_mask_token: int | None = None
    no_prefix_cache: bool = False
    snapshot_memory: float | None = None  # GiB on the host; by default, up to an eighth of what is free
    offload_memory: float | None = None  # the same for pages that a GPU gives up; by default, up to a quarter
    kv_cache_dir: str | None = None
    kv_cache_budget: int = DEFAULT_DISK_MIB
    cache_rounding: bool = False  # changes the output, as do the next four
    cache_type_k: str | None = None  # by default, the back end's own
    cache_type_v: str | None = None
    fa_window: int = 0  # tokens that full-attention layers see; 0 for all
    prefill_compression: str = "off"
    prefill_threshold: int = DEFAULT_THRESHOLD  # tokens, from which "auto" compresses
    prefill_keep_ratio: float = DEFAULT_KEEP_RATIO
    prefill_drafter: str | None = None  # the model that scores a prompt
    dir_steering_file: str | None = None  # this and the next five steer the model, and so change the output
    dir_steering_ffn: float | None = None
    dir_steering_attn: float | None = None
    control_vector: str | None = None  # "a.gguf,b.gguf"
    control_vector_scaled: str | None = None  # "a.gguf:0.8,b.gguf:-1"
    control_vector_layer_range: str | None = None  # the first and the last: "10,20"
    drafter_context: int | None = None  # the most tokens that any layer of the drafter sees
    gpu_memory: float | None = None  # GiB on each GPU; by default, all that is free
    target_gpus: str | None = None  # instead of a device, one for each range of layers: "0,1" or "0,cpu"
    target_layer_split: str | None = None  # their shares of the layers: "1,3"
    draft_gpu: str | None = None  # by default, that of the target's last layer
    tensor_parallel: int = 1  # ranks that each hold a part of every layer; with more, target_gpus names their devices
    nnodes: int = 1  # machines, which have equally many of them
    node_rank: int = 0  # this one's number
    master_addr: str | None = None  # of the first
    master_port: int = DEFAULT_MASTER_PORT
    threads: int | None = None  # on the CPU; by default, the cores that the process may use
    mmproj: str | None = None  # the vision tower's GGUF; by default, the tower that comes with the target
    no_mmproj: bool = False
    image_max_tokens: int | None = None  # that an image is shrunk to; by default, its family decides
    chat_template: str | None = field(default=None, repr=False)  # its text, which replaces the model's
    thinking: bool | None = None  # this and the rest are for requests that do not say
    reasoning_effort: str | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None

    @classmethod
    def of_flags(cls, chat_template_file: str | None = None, **flags: Any) -> Self:
        """Options from flags. The template is read here, since a replica's machine may not have the file."""
        return cls(**flags, chat_template=None if chat_template_file is None else _read_template(chat_template_file))

    def __post_init__(self) -> None:
        self._check_types()
        if (self.target is None) == (self.synthetic is None):
            raise SetupError("name one model, with either --target or --synthetic")
        if self.drafter and self.synthetic_drafter:
            raise SetupError("name one drafter, with either --drafter or --synthetic-drafter")
        for name, least in {
            "context": 2,
            "parallel": 1,
            "budget": 1,
            "drafter_window": 0,
            "drafter_mask_token": 0,
            "kv_cache_budget": 1,
            "fa_window": 0,
            "prefill_threshold": 1,
            "drafter_context": 1,
            "tensor_parallel": 1,
            "nnodes": 1,
            "node_rank": 0,
            "threads": 1,
            "image_max_tokens": 1,
        }.items():
            if (value := getattr(self, name)) is not None and value < least:
                raise SetupError(f"{_flag(name)} must be at least {least}, not {value}")
        for name, floor in {"snapshot_memory": 0, "gpu_memory": 0, "drafter_rope_base": 1}.items():
            if (value := getattr(self, name)) is not None and not floor < value < math.inf:
                raise SetupError(f"{_flag(name)} must be above {floor}, not {value}")
        if self.offload_memory is not None and not 0 <= self.offload_memory < math.inf:
            raise SetupError(f"--offload-memory must be at least 0, not {self.offload_memory}")
        for name, (*others, last) in _CHOICES.items():
            if (value := getattr(self, name)) not in (None, *others, last):
                raise SetupError(f"{_flag(name)} must be {', '.join(map(str, others))} or {last}, not {value!r}")
        if not 0 < self.prefill_keep_ratio <= 1:
            raise SetupError(f"--prefill-keep-ratio must be above 0 and at most 1, not {self.prefill_keep_ratio}")
        if self.prefill_compression != "off" and not self.prefill_drafter:
            raise SetupError(f"--prefill-compression {self.prefill_compression} needs a --prefill-drafter")
        if self.no_mmproj and (self.mmproj or self.image_max_tokens):
            given = "--mmproj" if self.mmproj else "--image-max-tokens"
            raise SetupError(f"{given} is for images, and --no-mmproj turns those off")
        if self.no_prefix_cache and self.kv_cache_dir:
            raise SetupError("--kv-cache-dir keeps the prefix cache on disk, and --no-prefix-cache turns that off")
        if self.reasoning_effort is not None and self.thinking is (self.reasoning_effort == "none"):
            switch = "--thinking" if self.thinking else "--no-thinking"
            raise SetupError(f"{switch} contradicts --reasoning-effort {self.reasoning_effort}; give only one")
        self._check_ranks()

    @property
    def has_ranks(self) -> bool:
        return self.tensor_parallel > 1

    @property
    def local_ranks(self) -> range:
        """The ranks on this machine."""
        each = self.tensor_parallel // self.nnodes
        return range(self.node_rank * each, (self.node_rank + 1) * each)

    def of_followers(self) -> Self:
        """Without what only the first rank opens."""
        return replace(self, no_drafts=True, draft_gpu=None, prefill_compression="off", mmproj=None, kv_cache_dir=None)

    def _check_types(self) -> None:
        """A program may pass on text from its own settings, and "false" would count as true."""
        for each in fields(self):
            types, words = _KINDS[(*get_args(each.type), each.type)[0]]
            if (value := getattr(self, each.name)) is not None and not isinstance(value, types):
                raise SetupError(f"{_flag(each.name)} must be {words}, not {value!r}")

    def _check_ranks(self) -> None:
        ranks, nodes = self.tensor_parallel, self.nnodes
        if ranks > MOST_RANKS:
            raise SetupError(f"--tensor-parallel must be at most {MOST_RANKS}, not {ranks}")
        if ranks % nodes:
            raise SetupError(f"--tensor-parallel {ranks} must be a multiple of --nnodes {nodes}: it counts all ranks")
        if self.node_rank >= nodes:
            raise SetupError(f"--node-rank {self.node_rank} must be below --nnodes {nodes}: the first machine has 0")
        if nodes > 1 and self.master_addr in (None, "", "0.0.0.0", "::"):
            raise SetupError(f"--nnodes {nodes} needs --master-addr, the address that the others reach the first by")
        if not 0 < self.master_port < 2**16:
            raise SetupError(f"--master-port must be from 1 to 65535, not {self.master_port}")
        if ranks > 1 and self.target_layer_split:
            raise SetupError("--tensor-parallel splits every layer, so it cannot go with --target-layer-split")


def _read_template(path: str) -> str:
    try:
        text = Path(os.path.expanduser(path)).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SetupError(f"--chat-template-file {path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SetupError(f"--chat-template-file {path} is not UTF-8 text; save it as that") from None
    if re.match(r'\s*\{\s*"', text):
        raise SetupError(f"--chat-template-file {path} is JSON; save the text of its chat_template as a file")
    if "{{" not in text:
        raise SetupError(f"--chat-template-file {path} is not a Jinja template: it has no {{{{ }}}} to write messages")
    return text


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def cache_folder() -> Path:
    """Where Lanewise keeps what it could work out again."""
    if folder := os.environ.get("LANEWISE_CACHE_DIR"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lanewise"
