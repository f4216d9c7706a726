"""What a screenshot costs: its first token, the longest wait of other streams meanwhile, and the tower's memory.

    python benchmarks/screenshots.py --synthetic qwen35-27b --mmproj qwen35-27b-mmproj --context 8192

The model runs in a process of its own, as `serve` runs it. The clock starts with a PNG's bytes, before they are
decoded. Each screenshot is new, but for those that are said to be sent again.
"""

import random
import sys
import time
from dataclasses import replace
from itertools import count, pairwise
from queue import SimpleQueue
from statistics import median
from typing import Annotated

import numpy as np
import torch
import typer
from PIL import Image, ImageDraw

from lanewise.commands import flags
from lanewise.core.client.engine_client import EngineClient
from lanewise.core.client.process_client import ProcessClient
from lanewise.core.errors import GenerationError, LanewiseError, SetupError
from lanewise.core.images.decoding import as_file
from lanewise.core.images.processor import Frame, Picture
from lanewise.core.lanes.loop import Lanes
from lanewise.core.messages.protocol import Report
from lanewise.core.messages.request import Request, Sampling, Update
from lanewise.core.model.tower import Tower
from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble

SIZE = 1920, 1080
TEXT_TOKENS = 20  # before a screenshot, and after it

_seeds = count()


def screenshot() -> bytes:
    """Lines of text beside a photograph's worth of noise: about a megabyte."""
    rng, image = np.random.default_rng(next(_seeds)), Image.new("RGB", SIZE, "white")
    image.paste(Image.fromarray(rng.integers(256, size=(480, 640, 3), dtype=np.uint8)), (1250, 40))
    for top in range(0, SIZE[1], 18):
        ImageDraw.Draw(image).text((20, top), rng.bytes(90).hex(" ", 3), "black")
    return as_file(image)


def tower_line(tower: Tower, picture: Picture) -> str:
    assert picture.pixels is not None
    ops, times, tokens = tower.ops, [], tower.processor.tokens(picture.height, picture.width)
    if ops.has_card:
        torch.cuda.reset_peak_memory_stats()
    for _ in range(3):
        start = time.perf_counter()
        for _ in tower.encode(picture.pixels[0]):
            ops.wait()
        ops.wait()
        times.append(1e3 * (time.perf_counter() - start))
    line = f"The tower alone, on a frame of {tokens:,} tokens: {median(times):.0f} ms"
    if not ops.has_card:
        return line
    peak = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    return f"{line}, and {peak >> 20} MiB of the {sum(tower.workspace_bytes(tokens)) >> 20} planned"


def assemble_and_time(options: Options, report: Report) -> Lanes:
    """In the engine's process."""
    lanes = assemble(options, report)
    if (tower := lanes.runner.tower) is None:
        raise SetupError("this model has no tower; name one with --mmproj")
    for file in (screenshot(), as_file(Image.new("RGB", (4096, 4096)))):
        report(tower_line(tower, tower.processor.picture(file)))
    return lanes


def random_tokens(client: EngineClient, tokens: int) -> list[int]:
    return random.Random(next(_seeds)).choices(range(client.summary.vocab), k=tokens)


def showing(client: EngineClient, file: bytes) -> Request:
    processor = client.summary.images
    assert processor
    picture, prompt, frames = processor.picture(file), random_tokens(client, TEXT_TOKENS), []
    for index in range(len(picture.texts) - 1):
        frames.append(Frame(picture, index, len(prompt), len(prompt) + processor.tokens(picture.height, picture.width)))
        prompt += [0] * frames[-1].tokens
    return Request((*prompt, *random_tokens(client, TEXT_TOKENS)), Sampling(0), 1, frames=tuple(frames))


def first_token_ms(client: EngineClient, request: Request, start: float) -> float:
    inbox = SimpleQueue[Update]()
    client.submit(request, inbox.put)
    while not (update := inbox.get()).finish:
        if update.error:
            raise GenerationError(update.error)
    return 1e3 * (time.perf_counter() - start)


def alone(client: EngineClient) -> dict[str, float]:
    file, start = screenshot(), time.perf_counter()
    request = showing(client, file)
    times = {"decoding the PNG": 1e3 * (time.perf_counter() - start)}
    times["first token after a screenshot"] = first_token_ms(client, request, start)
    frames = tuple(replace(frame, picture=replace(frame.picture, pixels=None)) for frame in request.frames)
    turn = replace(request, prompt=(*request.prompt, *random_tokens(client, 50)), frames=frames)
    times["the same sent again, with 50 more tokens"] = first_token_ms(client, turn, time.perf_counter())
    text = Request(tuple(random_tokens(client, len(request.prompt))), Sampling(0), 1)
    return times | {
        f"first token after {len(text.prompt):,} of text": first_token_ms(client, text, time.perf_counter())
    }


def beside(client: EngineClient, streams: int) -> dict[str, float]:
    file, heard, running = screenshot(), SimpleQueue[float](), []
    for index in range(streams):
        request = Request(tuple(random_tokens(client, 16)), Sampling(index), ignore_eos=True, draft=False)
        running.append(client.submit(request, lambda _, index=index: index or heard.put(time.perf_counter())))
    for _ in range(8):
        start = heard.get()
    ms = first_token_ms(client, showing(client, file), start)
    for stream_id in running:
        client.cancel(stream_id)
    moments = [start, *(heard.get() for _ in range(heard.qsize()))]
    return {
        f"first token beside {streams} decoding": ms,
        f"longest wait of those {streams}": 1e3 * max(later - earlier for earlier, later in pairwise(moments)),
    }


def measure(client: EngineClient, streams: int, repeats: int) -> None:
    for run in (alone, lambda client: beside(client, streams)):
        first, *others = (run(client) for _ in range(repeats + 1))
        for name, ms in first.items():
            later = [times[name] for times in others]
            print(f"{name}: {median(later):.0f} ms, at most {max(later):.0f}; the first time {ms:.0f}", flush=True)


@flags.takes_model(**flags.NO_DISK)
def main(
    options: Options,
    streams: Annotated[int, typer.Option(help="That decode while a screenshot is read.", min=1)] = 4,
    repeats: Annotated[int, typer.Option(min=1)] = 5,
) -> None:
    with ProcessClient("screenshots:assemble_and_time", options, print) as client:
        measure(client, streams, repeats)


if __name__ == "__main__":
    try:
        typer.run(main)
    except LanewiseError as error:
        sys.exit(f"error: {error}")
