"""The folder that training writes: a DFlash in the published layout, which also says how it was trained.

The weights' header holds all that changes as training goes on, so one rename makes a checkpoint.
"""

import fcntl
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from lanewise.core.drafters.dflash.config import Config
from lanewise.core.drafters.dflash.dialects import SAFETENSORS, TRAINED
from lanewise.core.drafters.dflash.sizes import Sizes
from lanewise.core.errors import GenerationError, SetupError, printable
from lanewise.core.weights.safetensors_file import CONFIG, WEIGHTS

FORMAT = 1  # of the section in the config, and of the history

_PARTIAL = ".lanewise-partial"  # a folder for the file that is being written


@dataclass(frozen=True)
class History:
    """The training that a checkpoint has had, over all runs."""

    steps: int = 0
    reply_tokens: int = 0
    seconds: float = 0.0


class DrafterFolder:
    """A folder that is empty or that training made. `descriptor` is what `locked` gives for it."""

    def __init__(self, path: Path, descriptor: int, target: str, origin: str | None) -> None:
        self.path, self._descriptor = path, descriptor
        self._section = {"format": FORMAT, "target": target, "from": origin}
        self.history: History | None = None  # None while there is no checkpoint
        self._config: dict[str, Any] = {}  # that goes with the checkpoint
        if names := set(os.listdir(path)) - {_PARTIAL}:
            config = self._read_config()
            if WEIGHTS in names:
                self._check_lineage(config[TRAINED])
                self._config, self._section, self.history = config, config[TRAINED], self._read_history()
        self._clear_partial()

    @property
    def adapted(self) -> bool:
        """Whether its first run started from another drafter."""
        return self._section.get("from") is not None

    def save(self, sizes: Sizes, config: Config, weights: Mapping[str, Tensor], history: History) -> None:
        """Make a checkpoint of weights that have the loader's names. If this fails or is killed, the last one stays."""
        if not all(values.isfinite().all() for values in weights.values()):
            kept = "its last good checkpoint" if self.history else "no checkpoint"
            raise GenerationError(f"training diverged: the weights are not finite, and {self.path} has {kept}")
        tensors = {SAFETENSORS.rename(name): values for name, values in weights.items()}
        header = {"format": "pt", TRAINED: json.dumps({"format": FORMAT, **asdict(history)})}
        if (wanted := self._config | published_config(sizes, config) | {TRAINED: self._section}) != self._config:
            self._replace(CONFIG, lambda file: file.write_text(json.dumps(wanted, indent=2) + "\n", "utf-8"))
            self._config = wanted
        self._replace(WEIGHTS, lambda file: save_file(tensors, file, header))
        self.history = history

    def _replace(self, name: str, write: Callable[[Path], object]) -> None:
        partial = self.path / _PARTIAL / name
        try:
            partial.parent.mkdir()
            write(partial)
            partial.chmod(partial.parent.stat().st_mode & 0o666)  # safetensors ignores the umask
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            partial.replace(self.path / name)
            os.fsync(self._descriptor)
        except (OSError, SafetensorError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise SetupError(f"{self.path / name} cannot be written: {cause}") from None
        finally:
            self._clear_partial()

    def _clear_partial(self) -> None:
        if (partial := self.path / _PARTIAL).is_dir():
            for file in partial.iterdir():
                file.unlink()
            partial.rmdir()

    def _read_config(self) -> dict[str, Any]:
        try:
            config = json.loads((self.path / CONFIG).read_bytes())
            version = config[TRAINED]["format"]
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            raise self._refusal("holds files that train-drafter did not write; name a new or empty folder") from None
        if version != FORMAT:
            raise self._refusal(f"has the format {version!r:.20}, which a later release wrote; {self._new_folder}")
        return dict(config)

    def _check_lineage(self, section: Mapping[str, Any]) -> None:
        target, origin = self._section["target"], self._section["from"]
        if section.get("target") != target:
            raise self._refusal(f"holds a drafter for {section.get('target')}, not {target}; {self._new_folder}")
        if origin not in (None, section.get("from")):
            raise self._refusal(f"holds a drafter that did not start from {origin}; drop --from, or name a new folder")

    def _read_history(self) -> History:
        try:
            with safe_open(self.path / WEIGHTS, "pt") as file:
                record = json.loads(file.metadata()[TRAINED])
            values = [record[field.name] for field in fields(History)]
            if all(0 <= value < math.inf for value in values):
                return History(int(values[0]), int(values[1]), float(values[2]))
        except (OSError, SafetensorError, ValueError, LookupError, TypeError, RecursionError):
            pass
        raise self._refusal(f"has a {WEIGHTS} that is damaged, or that train-drafter did not write; name a new folder")

    @property
    def _new_folder(self) -> str:
        return f"to adapt it, give --from {self.path} and a new --out"

    def _refusal(self, cause: str) -> SetupError:
        return SetupError(printable(f"--out {self.path} {cause}"))


@contextmanager
def locked(path: Path) -> Iterator[int]:
    """Make the folder if need be, and keep other runs out of it. One that was made here and stays empty goes again."""
    try:
        is_new = not path.exists()
        path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDONLY)
    except FileExistsError:
        raise SetupError(f"--out {path} is a file; name a new or empty folder") from None
    except OSError as error:
        raise SetupError(f"--out {path} cannot be made: {error.strerror}") from None
    try:
        if not os.access(path, os.W_OK):
            raise SetupError(f"--out {path} cannot be written to")
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(f"--out {path} is in use by another train-drafter") from None
        except OSError:  # some network file systems have no locks
            pass
        try:
            yield descriptor
        finally:
            if is_new and not os.listdir(path):
                path.rmdir()
    finally:
        os.close(descriptor)


def published_config(sizes: Sizes, config: Config) -> dict[str, Any]:
    """The config.json that `Config.from_hf` reads back, with the keys of z-lab's drafters."""
    sliding, yarn = [config.slides(index) for index in range(sizes.layers)], config.yarn
    scaling = yarn and {
        "rope_type": "yarn",
        "factor": yarn.stretch,
        "original_max_position_embeddings": yarn.context,
        "beta_fast": yarn.fast,
        "beta_slow": yarn.slow,
        "attention_factor": yarn.magnitude,
        "truncate": yarn.whole_pairs,
    }
    return {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "hidden_size": sizes.width,
        "intermediate_size": sizes.ffn_width,
        "num_hidden_layers": sizes.layers,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.kv_heads,
        "head_dim": sizes.head_size,
        "hidden_act": "silu",
        "attention_bias": False,
        "rms_norm_eps": config.eps,
        "rope_theta": config.rope_base,
        "rope_scaling": scaling,
        "layer_types": ["sliding_attention" if slides else "full_attention" for slides in sliding],
        "use_sliding_window": any(sliding),
        "sliding_window": config.window if any(sliding) else None,
        **({} if config.causal is None else {"is_causal": config.causal}),
        "vocab_size": config.vocab,
        "num_target_layers": config.target_layers,
        "block_size": config.block_size,
        "dflash_config": {"mask_token_id": config.mask_token, "target_layer_ids": list(config.taps)},
    }
