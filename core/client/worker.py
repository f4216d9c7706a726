"""Drives a round loop: loads it, and then alternates between commands and rounds."""

import copy
import gc
import logging
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue

from lanewise.core.errors import GenerationError, LanewiseError, RequestError, SetupError, described
from lanewise.core.messages.protocol import Assemble, Cancel, Command, Loop, Notice, Submit, UpdateWeights
from lanewise.core.messages.request import Finish, Update
from lanewise.core.options import Options

logger = logging.getLogger(__name__)

Notify = Callable[[Notice], None]

_STATS_SECONDS = 0.25
_IDLE_STATS_SECONDS = 1.0  # so that silence always means a long round, or a frozen one


def run_worker(assemble: Assemble, options: Options, commands: SimpleQueue[Command], notify: Notify) -> None:
    """Load the model, then run rounds until told to end. The last notice of a loop that fails is its error."""
    failure = _load_and_serve(assemble, options, commands, notify)
    gc.collect()  # recordings tie a model into cycles, and the next one may need its memory
    if failure:
        notify(failure)


def _load_and_serve(
    assemble: Assemble, options: Options, commands: SimpleQueue[Command], notify: Notify
) -> LanewiseError | None:
    loop = None
    try:
        loop = assemble(options, notify)
        notify(loop.summary)
        _serve(loop, commands, notify)
    except LanewiseError as error:
        return copy.copy(error)  # without its traceback, whose frames hold the weights
    except Exception as error:
        logger.exception("The round loop failed")
        cause = described(error)
        return SetupError(f"loading failed: {cause}") if loop is None else GenerationError(f"a round failed: {cause}")
    return None


def _serve(loop: Loop, commands: SimpleQueue[Command], notify: Notify) -> None:
    """Obey commands and run rounds, in that order. It sleeps while there are neither."""
    stats_due = 0.0
    while True:
        if time.monotonic() >= stats_due or not loop.busy:
            notify(loop.stats())
            stats_due = time.monotonic() + _STATS_SECONDS * loop.busy  # work is announced before it starts
        if loop.busy and commands.empty():
            if updates := loop.advance():
                notify(updates)
            continue
        try:
            command = commands.get(timeout=_IDLE_STATS_SECONDS)
        except Empty:
            continue
        match command:
            case Submit(stream_id, request):
                loop.submit(stream_id, request)
            case Cancel(stream_id):
                loop.cancel(stream_id)
            case UpdateWeights():
                notify(_update_weights(loop, command))
                del command  # or it would hold the caller's tensors until the next one comes
            case None:
                loop.close()
                return


def _update_weights(loop: Loop, command: UpdateWeights) -> list[Update]:
    """A refusal leaves the loop as it was. Any other failure ends it, as its weights may be half written."""
    try:
        return [*loop.update_weights(command.tensors), Update(command.stream_id, finish=Finish("stop", 0, 0, 0))]
    except RequestError as error:
        return [Update(command.stream_id, error=error.message)]
    except Exception as error:
        raise GenerationError(f"updating the weights failed, and the engine has stopped: {described(error)}") from None
