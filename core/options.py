"""What to load and how to run it: the flags of the commands, and the arguments of `Engine`."""

from dataclasses import dataclass

from lanewise.core.errors import SetupError

DEFAULT_CONTEXT = 8192


@dataclass(frozen=True)
class Options:
    target: str | None = None  # a GGUF file, a safetensors file or folder, or a hub name
    synthetic: str | None = None  # instead of a target: random weights at a published model's shapes
    drafter: str | None = None
    device: str = "auto"
    context: int | None = None  # tokens of prompt plus reply; by default 8,192 or the model's limit if lower
    parallel: int = 8  # streams in flight
    no_drafts: bool = False

    def __post_init__(self) -> None:
        if (self.target is None) == (self.synthetic is None):
            raise SetupError("name one model, with either --target or --synthetic")
        if self.context is not None and self.context < 2:
            raise SetupError(f"--context must be at least 2, not {self.context}")
        if self.parallel < 1:
            raise SetupError(f"--parallel must be at least 1, not {self.parallel}")
