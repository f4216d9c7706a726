"""Runs the tower between rounds, a few steps at a time, for the frames that prompts are about to reach."""

import time
from collections import OrderedDict
from collections.abc import Collection, Generator, Hashable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from torch import Tensor

from lanewise.core.errors import OutOfMemory, allocating
from lanewise.core.images.decoding import BadImage
from lanewise.core.images.processor import Frame, Picture
from lanewise.core.lanes.chunks import LONGEST_MS
from lanewise.core.lanes.stream import Stream
from lanewise.core.memory.plan import Memory
from lanewise.core.model.tower import Tower
from lanewise.core.state.limits import Limits

_BESIDE_S = 0.02  # of the tower between two rounds, while other streams wait
_ALONE_S = LONGEST_MS / 1e3  # and otherwise


@dataclass(frozen=True)
class _Job:
    key: Hashable
    steps: Generator[None, None, Tensor]


class Encoder:
    """Gives streams their frames' rows. It keeps the latest, within a budget, for prompts that are computed again.

    Rows that a stream is about to read are never given up, and it can always read them, so no work is done twice.
    """

    def __init__(self, tower: Tower, limits: Limits, keeps: bool) -> None:
        """Unless it `keeps` them, rows serve only the stream that they were made for."""
        self._tower, self._reach, self._budget, self._keeps = tower, limits.rows, _kept_tokens(tower, limits), keeps
        self._rows = OrderedDict[Hashable, Tensor]()  # the most recently wanted last
        self._job: _Job | None = None
        self._decoder = ThreadPoolExecutor(1, "lanewise images")
        self._decoded: dict[bytes, Future[Picture]] = {}  # by digest: the next two that came without their pixels

    @staticmethod
    def memory(tower: Tower, width: int, limits: Limits) -> Memory:
        """The kept rows and a round's own, of the model's width, and the tower's activations."""
        held, passing = tower.workspace_bytes(min(tower.processor.most_tokens, limits.context))
        return Memory(4 * width * (_kept_tokens(tower, limits) + limits.rows), held + 4 * width * limits.rows, passing)

    def advance(self, streams: Collection[Stream]) -> dict[Stream, str]:
        """Work for a while, oldest stream first, and tell each how far it can read. Returns those that have failed."""
        seeing = [stream for stream in streams if stream.request.frames]
        deadline = time.monotonic() + (_BESIDE_S if len(streams) > 1 else _ALONE_S)
        patient = not any(stream.decoding for stream in streams)
        while (missing := self._hand_out(seeing)) and time.monotonic() < deadline:
            key = self._job.key if self._job and self._job.key in missing else next(iter(missing))
            stream, frame = missing[key]
            try:
                with allocating():
                    if not self._job or self._job.key != key:
                        self._job = None
                        self._decode_ahead(stream, frame)
                        if not self._start(key, frame, seeing, deadline if patient else 0):
                            break
                    self._work(deadline)
            except (OutOfMemory, BadImage) as error:
                self._job = None
                self._decoded.clear()
                return {stream: f"an image could not be encoded: {error}"}
        if not missing:
            self._job = None
        return {}

    def clear(self) -> None:
        """Forget all that the tower has made."""
        self._rows.clear()
        self._job = None

    def close(self) -> None:
        self._decoder.shutdown(wait=False, cancel_futures=True)

    def _key(self, stream: Stream, frame: Frame) -> Hashable:
        return stream.request.namespace if self._keeps and stream.request.cache else stream.id, frame.digest

    def _hand_out(self, streams: Collection[Stream]) -> dict[Hashable, tuple[Stream, Frame]]:
        """Give each stream the rows that its next round could read. Returns the first frame that each one lacks."""
        missing: dict[Hashable, tuple[Stream, Frame]] = {}
        for stream in streams:
            stream.encoded = []
            for frame in stream.frames_ahead:
                if frame.start >= stream.allocation.length + self._reach:
                    break
                if (key := self._key(stream, frame)) not in self._rows:
                    missing.setdefault(key, (stream, frame))
                    break
                self._rows.move_to_end(key)
                stream.encoded.append(self._rows[key])
        return missing

    def _decode_ahead(self, stream: Stream, frame: Frame) -> None:
        """Have the thread decode this frame's picture, and then the stream's next."""
        later = (other.picture for other in stream.frames_ahead if other.start > frame.start)
        following = next((picture for picture in later if picture.digest != frame.picture.digest), frame.picture)
        self._decoded = {
            picture.digest: self._decoded.get(picture.digest)
            or self._decoder.submit(self._tower.processor.picture, picture.file)
            for picture in {frame.picture.digest: frame.picture, following.digest: following}.values()
            if picture.pixels is None
        }

    def _start(self, key: Hashable, frame: Frame, streams: Collection[Stream], deadline: float) -> bool:
        """False if the frame's pixels are not there by the deadline, or if its rows have no room yet."""
        pixels = frame.picture.pixels
        if pixels is None:
            decoding = self._decoded[frame.picture.digest]
            if not wait([decoding], max(deadline - time.monotonic(), 0)).done:
                return False
            if decoding.result().digest != frame.picture.digest or (pixels := decoding.result().pixels) is None:
                raise BadImage("its pixels differ from those that the request was made with")
        in_use = {id(rows) for stream in streams for rows in stream.encoded}
        spare = [key for key, rows in self._rows.items() if id(rows) not in in_use]
        while sum(map(len, self._rows.values())) + frame.tokens > self._budget:
            if not spare:
                return False
            del self._rows[spare.pop(0)]
        self._job = _Job(key, self._tower.encode(pixels[frame.index]))
        return True

    def _work(self, deadline: float) -> None:
        """A step at least. The device is waited for after each, or it would have all of them before the next round."""
        assert self._job
        try:
            next(self._job.steps)
            while time.monotonic() < deadline:
                self._tower.ops.wait()
                next(self._job.steps)
        except StopIteration as end:
            self._rows[self._job.key], self._job = end.value, None
        self._tower.ops.wait()


def _kept_tokens(tower: Tower, limits: Limits) -> int:
    return min(tower.processor.most_tokens, limits.context) + limits.rows
