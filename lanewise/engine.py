"""A model to call from Python."""

import asyncio
import os
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing, closing
from typing import Any, Self, Unpack, overload

import numpy as np
import torch

from lanewise.api.arguments import AnyPrompt, Arguments, Ids, as_prompt, as_tensors, for_each, plain, prepare
from lanewise.api.progress import with_progress
from lanewise.api.replies import reply_of
from lanewise.api.scores import Scorable, ScoreArguments, is_batch, prepare_score, score_of
from lanewise.api.tokenizer import EngineTokenizer
from lanewise.core.client.thread_client import ThreadClient
from lanewise.core.errors import RequestError
from lanewise.core.messages.request import Request, Update
from lanewise.core.options import (
    DEFAULT_BUDGET,
    DEFAULT_DISK_MIB,
    DEFAULT_KEEP_RATIO,
    DEFAULT_MASTER_PORT,
    DEFAULT_THRESHOLD,
    Options,
)
from lanewise.core.startup.assembly import serving_loop
from lanewise.core.startup.preflight import download
from lanewise.core.startup.short_names import resolved
from lanewise.reply import Reply, Score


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
        tensor_parallel: int = 1,
        nnodes: int = 1,
        master_addr: str | None = None,
        master_port: int = DEFAULT_MASTER_PORT,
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
        dir_steering_file: str | os.PathLike[str] | None = None,
        dir_steering_ffn: float | None = None,
        dir_steering_attn: float | None = None,
        control_vector: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
        control_vector_scaled: str | Sequence[str] | Mapping[str | os.PathLike[str], float] | None = None,
        control_vector_layer_range: str | Sequence[int] | None = None,
        threads: int | None = None,
        mmproj: str | os.PathLike[str] | None = None,
        no_mmproj: bool = False,
        image_max_tokens: int | None = None,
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

    @property
    def tokenizer(self) -> EngineTokenizer | None:
        """None if the model's files have none."""
        return EngineTokenizer(self._client) if self._client.tokenizer else None

    def generate(self, prompt: AnyPrompt, **controls: Unpack[Arguments]) -> Reply:
        """Continue text or token ids, or answer chat messages. By default greedily, for up to 64 tokens."""
        read, request = prepare(self._client, prompt, controls)
        return reply_of(self._client, read, request, self._finish([request])[0])

    def stream(self, prompt: AnyPrompt, **controls: Unpack[Arguments]) -> Generator[str, None, None]:
        """The text of `generate`, piece by piece. Closing the generator cancels the reply."""
        return self._pieces(prepare(self._client, prompt, _for_text(controls))[1])

    async def agenerate(self, prompt: AnyPrompt, **controls: Unpack[Arguments]) -> Reply:
        """`generate` for asyncio. Cancelling its task cancels the reply."""
        read, request = await asyncio.to_thread(prepare, self._client, prompt, controls)
        async with aclosing(self._client.async_updates(request)) as updates:
            return reply_of(self._client, read, request, [update async for update in updates])

    async def astream(self, prompt: AnyPrompt, **controls: Unpack[Arguments]) -> AsyncGenerator[str, None]:
        """`stream` for asyncio. Closing the generator, or cancelling its task, cancels the reply."""
        _, request = await asyncio.to_thread(prepare, self._client, prompt, _for_text(controls))
        async with aclosing(self._client.async_updates(request)) as updates:
            async for update in updates:
                if update.text:
                    yield update.text

    def generate_batch(
        self,
        prompts: Iterable[AnyPrompt],
        controls: Iterable[Arguments] | None = None,
        *,
        progress: bool | None = None,
        **shared: Unpack[Arguments],
    ) -> list[Reply]:
        """What `generate` gives for each prompt, in order. Each prompt's own `controls` override the `shared` ones.

        All are checked before any runs. By default, progress is shown if stderr is a terminal.
        """
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise RequestError("prompts", "prompts must be a list of prompts")
        listed = list(prompts)
        own: list[Mapping[str, Any]] = [{}] * len(listed)
        if controls is not None:
            own = list(controls) if isinstance(controls, Iterable) else [controls]
        if len(own) != len(listed) or not all(isinstance(each, Mapping) for each in own):
            raise RequestError("controls", f"controls must be a list of {len(listed)} dicts, one for each prompt")
        calls = for_each(
            "prompts", range(len(own)), lambda at: prepare(self._client, listed[at], {**shared, **own[at]})
        )
        finished = self._finish([request for _, request in calls], "Generating", progress)
        return [reply_of(self._client, *call, updates) for call, updates in zip(calls, finished, strict=True)]

    @overload
    def score(  # type: ignore[overload-overlap]  # a text is a sequence of texts too
        self, texts: Scorable, *, progress: bool | None = None, **controls: Unpack[ScoreArguments]
    ) -> Score: ...

    @overload
    def score(
        self, texts: Sequence[Scorable], *, progress: bool | None = None, **controls: Unpack[ScoreArguments]
    ) -> list[Score]: ...

    def score(
        self, texts: Any, *, progress: bool | None = None, **controls: Unpack[ScoreArguments]
    ) -> Score | list[Score]:
        """The logprobs of text, of ids, or of the continuation in a (context, continuation); or of each in a list.

        They are, bit for bit, those that generating the same tokens reports.
        """
        if not is_batch(texts):
            request = prepare_score(self._client, texts, controls)
            return score_of(request, self._finish([request], "Scoring", bool(progress))[0])
        requests = for_each("texts", texts, lambda text: prepare_score(self._client, text, controls))
        return list(map(score_of, requests, self._finish(requests, "Scoring", progress)))

    def logits(self, token_ids: Ids) -> torch.Tensor:
        """float32 [len(token_ids), vocab], on the CPU. Row t follows tokens 0..t."""
        (updates,) = self._finish([self._client.prepare(as_prompt(token_ids), {}, logits=True)])
        return torch.from_numpy(np.concatenate([update.logits for update in updates if update.logits is not None]))

    def update_weights(self, named_tensors: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        """Replace some or all weights, by their Hugging Face names, between two rounds. A wrong one changes nothing.

        Afterwards the logits are those of a fresh engine on the new weights, in the types that the model's files have.
        """
        self._client.update_weights(as_tensors(named_tensors))

    def close(self) -> None:
        """Free the model. Replies in flight raise a `GenerationError`."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _finish(
        self, requests: Sequence[Request], doing: str = "", progress: bool | None = False
    ) -> list[list[Update]]:
        """Each request's updates."""
        with closing(self._client.finish_all(requests)) as finishing:
            finished = dict(with_progress(finishing, len(requests), doing, progress))
        return [finished[index] for index in range(len(requests))]

    def _pieces(self, request: Request) -> Generator[str, None, None]:
        with closing(self._client.updates(request)) as updates:
            yield from (update.text for update in updates if update.text)


def _for_text(controls: Arguments) -> Arguments:
    if controls.get("top_logprobs"):
        raise RequestError("top_logprobs", "top_logprobs needs a whole reply, and a stream gives only text")
    return controls


def _as_flag(value: Any) -> Any:
    """Paths, devices, arrays and lists, as a command line would give them."""
    value = plain(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        value = [f"{key}:{item}" for key, item in value.items()]
    if isinstance(value, list | range):
        return ",".join(map(str, value))
    return str(value) if isinstance(value, torch.device) else value
