"""Models on the Hugging Face hub. One that is already in the cache is opened without touching the network."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lanewise.core.errors import ModelError
from lanewise.core.weights.gguf_file import gguf_models, model_name, shard_names
from lanewise.core.weights.safetensors_file import CONFIG, INDEX, WEIGHTS, indexed_shards
from lanewise.core.weights.settings import refusal

_NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<tag>[\w.-]+)|/(?P<file>(?:\w[^/]*/)*\w[^/]*\.gguf))?", re.A)
_TOKENIZER = "tokenizer.json"
_COMPANIONS = (
    CONFIG,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    _TOKENIZER,
)
_LISTING_TIMEOUT_S = 15


@dataclass(frozen=True)
class HubName:
    """`org/repo`, `org/repo:Q4_K_M` or `org/repo/file.gguf`."""

    text: str
    repo: str
    tag: str | None
    file: str | None

    @classmethod
    def parse(cls, text: str) -> "HubName | None":
        parts = _NAME.fullmatch(text)
        return parts and cls(text, parts["repo"], parts["tag"], parts["file"])


def fetch(name: HubName) -> Path:
    """The model's folder or first GGUF file in the hub's cache, downloaded if need be."""
    cached = _cached(name)
    if cached and (cached.is_file() or (cached / _TOKENIZER).exists()):
        return cached
    try:
        return _download(name)
    except ModelError:
        if cached:  # weights without a tokenizer still work on token ids
            return cached
        raise


def _cached(name: HubName) -> Path | None:
    from huggingface_hub import constants

    root = Path(constants.HF_HUB_CACHE, f"models--{name.repo.replace('/', '--')}")
    with suppress(OSError, ModelError):
        snapshot = root / "snapshots" / (root / "refs" / "main").read_text().strip()
        files = {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}
        return _gather(name, files, snapshot.joinpath)
    return None


def _download(name: HubName) -> Path:
    import huggingface_hub as hub
    from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

    try:
        listing = hub.model_info(name.repo, timeout=_LISTING_TIMEOUT_S).siblings or []
        files = {entry.rfilename for entry in listing}
        return _gather(name, files, lambda file: Path(hub.hf_hub_download(name.repo, file)))
    except ModelError:
        raise
    except GatedRepoError as error:
        raise refusal(name.text, "the repository is gated; accept its terms and run `hf auth login`") from error
    except (RepositoryNotFoundError, HFValidationError) as error:
        raise refusal(name.text, "no such file or folder, and no such repository on the hub") from error
    except Exception as error:  # the hub's transports share no base class
        detail = str(error).strip().partition("\n")[0] or type(error).__name__
        raise refusal(name.text, f"no such file or folder, and it could not be downloaded: {detail}") from error


def _gather(name: HubName, files: Collection[str], get: Callable[[str], Path]) -> Path:
    """Get those of a repository's files that the model needs."""

    def get_all(wanted: list[str]) -> Path:
        for file in wanted:
            if file not in files:
                raise refusal(name.text, f"the repository has no file {file}")
        first, *_ = map(get, wanted)
        return first

    if name.file or name.tag or CONFIG not in files or not (WEIGHTS in files or INDEX in files):
        return get_all(shard_names(name.file or _choose_gguf(name, gguf_models(files))))
    get_all([file for file in _COMPANIONS if file in files])  # first, so that whole weights imply a whole model
    return get_all([WEIGHTS] if WEIGHTS in files else indexed_shards(get(INDEX))).parent


def _choose_gguf(name: HubName, models: list[str]) -> str:
    if not models:
        raise refusal(name.text, f"the repository has no GGUF file{'' if name.tag else ' and no safetensors model'}")
    ending = re.compile(rf"(^|[-_.]){re.escape(name.tag or '')}$", re.IGNORECASE)
    matches = [file for file in models if not name.tag or ending.search(model_name(file))]
    if len(matches) != 1:
        how = f"{name.repo}:TYPE or {name.repo}/FILE"
        raise refusal(name.text, f"name one of the repository's models as {how}: {', '.join(matches or models)}")
    return matches[0]
