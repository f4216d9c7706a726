"""A model to call from Python."""

import os
import weakref
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from typing import Any, Self, Unpack

import numpy as np
import torch

from lanewise.core.client.thread_client import ThreadClient
from lanewise.core.errors import RequestError
from lanewise.core.messages.controls import Controls
from lanewise.core.messages.request import Request, Update
from lanewise.core.options import DEFAULT_BUDGET, DEFAULT_DISK_MIB, DEFAULT_KEEP_RATIO, DEFAULT_THRESHOLD, Options
from lanewise.core.startup.assembly import serving_loop
from lanewise.core.startup.preflight import download
from lanewise.core.startup.short_names import resolved
from lanewise.core.text.chat import Chat, Message, Prompt
from lanewise.reply import Reply

_DEFAULTS = Controls(max_tokens=64)


class Engine:
    """Loads a model and runs it until closed. Calls from several threads share rounds, and never change each other.

    `target` and `drafter` are GGUF files, safetensors files or folders, or hub names. The options are the flags of
    `lanewise serve`.
    """

    def __init__(
        self,
        target: str | os.PathLike[str] | None = None,
        *,
        drafter: str | os.PathLike[str] | None = None,
        device: str | torch.device = "auto",
        context: int | None = None,
        parallel: int | None = None,
        gpu_memory: float | None = None,
        target_gpus: str | Sequence[int | str] | None = None,
        target_layer_split: str | Sequence[float] | None = None,
        draft_gpu: int | str | None = None,
        no_drafts: bool = False,
        budget: int = DEFAULT_BUDGET,
        drafter_bits: int | None = None,
        drafter_window: int | None = None,
        drafter_context: int | None = None,
        drafter_rope_base: float | None = None,
        drafter_mask_token: int | None = None,
        no_prefix_cache: bool = False,
        snapshot_memory: float | None = None,
        offload_memory: float | None = None,
        kv_cache_dir: str | os.PathLike[str] | None = None,
        kv_cache_budget: int = DEFAULT_DISK_MIB,
        cache_type_k: str | None = None,
        cache_type_v: str | None = None,
        cache_rounding: bool = False,
        fa_window: int = 0,
        prefill_compression: str = "off",
        prefill_threshold: int = DEFAULT_THRESHOLD,
        prefill_keep_ratio: float = DEFAULT_KEEP_RATIO,
        prefill_drafter: str | os.PathLike[str] | None = None,
        threads: int | None = None,
        chat_template_file: str | os.PathLike[str] | None = None,
        thinking: bool | None = None,
        reasoning_effort: str | None = None,
        temperature: float | None = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
        synthetic: str | None = None,
        synthetic_drafter: str | None = None,
    ) -> None:
        given = locals() | {"draft_gpu": None if draft_gpu is None else str(draft_gpu)}
        options = Options.of_flags(**{name: _as_flag(value) for name, value in given.items() if name != "self"})
        download(options := resolved(options))  # here, where Ctrl-C can interrupt it
        self._client = ThreadClient(serving_loop, options)
        self._close = weakref.finalize(self, self._client.close)

    def generate(self, prompt: str | Sequence[int] | Sequence[Message], **controls: Unpack[Controls]) -> Reply:
        """Continue text or token ids, or answer chat messages. By default greedily, for up to 64 tokens."""
        request = self._client.prepare(_as_prompt(prompt), _DEFAULTS | controls)
        updates = self._finish(request)
        finish = updates[-1].finish
        assert finish is not None
        return Reply(
            text="".join(update.text for update in updates),
            token_ids=[token for update in updates for token in update.tokens],
            logprobs=[logprob for update in updates for logprob in update.logprobs],
            finish_reason=finish.reason,
            seed=request.sampling.seed,
            cached_tokens=finish.cached_tokens,
            rounds=finish.rounds,
            drafted=finish.drafted,
            accepted=finish.accepted,
            compression=updates[-1].compression,
        )

    def stream(
        self, prompt: str | Sequence[int] | Sequence[Message], **controls: Unpack[Controls]
    ) -> Generator[str, None, None]:
        """The text of `generate`, piece by piece. Closing the generator cancels the reply."""
        return self._pieces(self._client.prepare(_as_prompt(prompt), _DEFAULTS | controls))

    def logits(self, token_ids: Sequence[int]) -> torch.Tensor:
        """float32 [len(token_ids), vocab], on the CPU. Row t follows tokens 0..t."""
        updates = self._finish(self._client.prepare(_as_prompt(token_ids), {}, logits=True))
        return torch.from_numpy(np.concatenate([update.logits for update in updates if update.logits is not None]))

    def close(self) -> None:
        """Free the model. Replies in flight raise a `GenerationError`."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _finish(self, request: Request) -> list[Update]:
        with closing(self._client.updates(request)) as updates:
            return list(updates)

    def _pieces(self, request: Request) -> Generator[str, None, None]:
        with closing(self._client.updates(request)) as updates:
            yield from (update.text for update in updates if update.text)


def _as_flag(value: Any) -> Any:
    """Paths, devices and lists, as a command line would give them."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple | range):
        return ",".join(map(str, value))
    return str(value) if isinstance(value, torch.device) else value


def _as_prompt(prompt: Any) -> Prompt:
    if isinstance(prompt, str):
        return prompt
    items = prompt.tolist() if isinstance(prompt, np.ndarray | torch.Tensor) else prompt
    if not isinstance(items, Sequence) or isinstance(items, bytes):
        raise RequestError("prompt", "prompt must be text, a list of token ids or a list of chat messages")
    if items and isinstance(items[0], Mapping):
        return Chat(items)
    return [item.item() if isinstance(item, np.integer) else item for item in items]
