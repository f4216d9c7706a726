"""Reads a chat's images on the caller's thread: which of them the model sees, and what it is told of the others."""

import hashlib
import math
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from lanewise.core.errors import RequestError
from lanewise.core.images.decoding import BadImage, pixel_count
from lanewise.core.images.parts import SCREENSHOT, file_of, is_image
from lanewise.core.images.processor import ImageProcessor, Picture
from lanewise.core.text.chat import Chat
from lanewise.core.text.prompts.images import ChatImages
from lanewise.core.text.prompts.messages import is_lone, parts_of

MAX_IMAGES = 100
MAX_ALL_PIXELS = 1 << 29

_DROPPED_TOGETHER = 16  # images, since each drop changes a conversation's prefix
_REMEMBERED = 4096  # files
_DECODING = 2  # at one time; the largest image takes most of a gigabyte
_TOO_OLD = "[An earlier image was left out here: only the newest are shown.]"

_Place = tuple[int, int]  # of a part: its message, and its index there


class ImageReader:
    """A file is decoded when it is first seen. After that, its digest is all that a cached prefix needs."""

    def __init__(self, processor: ImageProcessor) -> None:
        self._processor = processor
        self._known = OrderedDict[tuple[bytes, bytes], Picture]()  # by namespace and file, without files or pixels
        self._lock, self._decoding = threading.Lock(), threading.Semaphore(_DECODING)

    def read(self, chat: Chat, namespace: bytes) -> Chat:
        """The chat with a mark or a note in the place of each image.

        An image is refused only in the question that a person has just asked. A history is sent again, so there it
        becomes a note, as do all but the newest of too many.
        """
        contents = [parts_of(each.get("content")) if isinstance(each, Mapping) else [] for each in chat.messages]
        places = [(i, j) for i, parts in enumerate(contents) for j, part in enumerate(parts) if is_image(part)]
        if not places:
            return chat
        parts: dict[_Place, Any] = {(i, j): contents[i][j] for i, j in places}
        notes, pictures = _Notes(chat, parts), list[Picture]()
        images, marks = ChatImages(self._processor, pictures), dict[_Place, str]()
        for place, file in _newest(parts, notes).items():
            with notes.noting(place):
                picture = self._picture(file, namespace)
                marks[place] = images.mark(len(pictures), opens_message=not place[1])
                if pictures:  # only the last keeps its pixels, so that a waiting request is small
                    pictures[-1] = replace(pictures[-1], pixels=None)
                pictures.append(picture)
        for i, j in places:
            contents[i][j] = marks.get((i, j)) or notes.texts.get((i, j), _TOO_OLD)
        changed = {i for i, _ in places}
        messages = [{**each, "content": contents[i]} if i in changed else each for i, each in enumerate(chat.messages)]
        return replace(chat, messages=messages, images=images)

    def _picture(self, file: bytes, namespace: bytes) -> Picture:
        """Namespaces share nothing, or a quick answer would tell that another has sent this file."""
        key = namespace, hashlib.sha256(file).digest()
        with self._lock:
            if known := self._known.get(key):
                self._known.move_to_end(key)
                return replace(known, file=file)
        with self._decoding:
            picture = self._processor.picture(file)
        with self._lock:
            self._known[key] = replace(picture, file=b"", pixels=None)
            if len(self._known) > _REMEMBERED:
                self._known.popitem(last=False)
        return picture


class _Notes:
    """What the model is told of the images that cannot be read."""

    def __init__(self, chat: Chat, parts: Mapping[_Place, Any]) -> None:
        last = chat.messages[-1]
        asks = not chat.tools and isinstance(last, Mapping) and last.get("role") == "user"
        first = 0 if is_lone(chat) else len(chat.messages) - asks  # of the question's messages
        self._asked = {place for place, part in parts.items() if place[0] >= first and part["type"] != SCREENSHOT}
        self.texts: dict[_Place, str] = {}

    def is_asked(self, place: _Place) -> bool:
        return place in self._asked

    def refuse_if_asked(self, place: _Place, cause: object) -> None:
        if self.is_asked(place):
            name = f"messages[{place[0]}].content[{place[1]}]"
            raise RequestError(name, f"{name} holds an image that {cause}")

    @contextmanager
    def noting(self, place: _Place) -> Iterator[None]:
        try:
            yield
        except BadImage as error:
            self.refuse_if_asked(place, error)
            self.texts[place] = f"[An image was left out here: it {error}.]"


def _newest(parts: Mapping[_Place, Any], notes: _Notes) -> dict[_Place, bytes]:
    """The files of as many of the last images as the limits allow, in order. Only their headers are read."""
    places, files, pixels = list(parts), dict[_Place, bytes](), 0
    for seen, place in enumerate(reversed(places)):
        if seen < MAX_IMAGES:
            with notes.noting(place):
                pixels += pixel_count(file := file_of(parts[place]))
                files[place] = file
        if seen == MAX_IMAGES or pixels > MAX_ALL_PIXELS:
            limit = f"{MAX_IMAGES} images" if seen == MAX_IMAGES else f"{MAX_ALL_PIXELS:,} pixels in all"
            notes.refuse_if_asked(place, f"is past the limit of {limit}")
            step = max(min(_DROPPED_TOGETHER, seen // 4), 1)
            dropped = math.ceil((len(places) - seen) / step) * step
            places = [own for index, own in enumerate(places) if index >= dropped or notes.is_asked(own)]
            break
    return {place: files[place] for place in places if place in files}
