"""A client whose round loop runs in another process of this machine."""

import logging
from contextlib import suppress

from lanewise.core.client.engine_client import EngineClient
from lanewise.core.client.loop_process import LoopProcess
from lanewise.core.errors import GenerationError, RequestError
from lanewise.core.messages.protocol import Command, Notice, Report
from lanewise.core.options import Options
from lanewise.core.text.chat import Chat
from lanewise.core.text.prompts.caps import ASK
from lanewise.core.text.prompts.prompt import encode_chat

logger = logging.getLogger(__name__)


class ProcessClient(EngineClient):
    """Runs a round loop in a child process. `assemble` names the function that builds it, as "module:function"."""

    def __init__(self, assemble: str, options: Options, report: Report = lambda line: None) -> None:
        super().__init__(options, report)
        self._process = LoopProcess(assemble, self._receive)
        try:
            self._load(options)
        except BaseException:
            self.close()
            raise

    @property
    def outage(self) -> str | None:
        return self.failure or self._process.frozen

    def _load(self, options: Options) -> None:
        from lanewise.core.family import tokenizer_of  # imports torch, while the child does too
        from lanewise.core.startup.preflight import download
        from lanewise.core.weights.source import open_checkpoint

        download(options)
        # The child gets its options only now, so it finds a hub model in the cache.
        checkpoint = None if options.target is None else open_checkpoint(options.target)
        self._process.send(options)
        self.tokenizer = None if checkpoint is None else tokenizer_of(checkpoint, options.chat_template)
        if self.tokenizer:
            with suppress(RequestError):  # while the child loads: a first chat starts a worker, and tries the template
                encode_chat(self.tokenizer, Chat([ASK]))
        self.summary = self._loaded.result()

    def _send(self, command: Command) -> None:
        self._process.send(command)

    def _join(self) -> None:
        self._process.join()

    def _receive(self, notice: Notice) -> None:
        if isinstance(notice, GenerationError) and self._loaded.done() and not self.failure:
            logger.error("%s", notice)
        super()._receive(notice)
