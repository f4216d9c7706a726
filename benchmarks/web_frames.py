"""How many frames a second the web process sustains, behind a scripted round loop that takes a millisecond a round.

python benchmarks/web_frames.py
"""

import sys
import time
from pathlib import Path

from http_load import serving, steady_speed

from lanewise.core.client.process_client import ProcessClient
from lanewise.core.options import Options

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = {"messages": [{"role": "user", "content": " ".join(["river"] * 1000)}], "max_tokens": 3000}
STREAMS = (1, 8, 32)


def main() -> None:
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # the script is the tests'
    options = Options(TOKENIZER, parallel=max(STREAMS))
    with ProcessClient("tests.support.scripted_lanes:ScriptedLanes", options) as engine, serving(engine) as send:
        for streams in STREAMS:
            start = time.process_time()
            replies = send([CHAT] * streams)
            frame_us = 1e6 * (time.process_time() - start) / sum(len(reply.arrivals) for reply in replies)
            print(f"{streams:2} streams: {steady_speed(replies):7,.0f} tok/s, {frame_us:4.0f} us of CPU a frame")


if __name__ == "__main__":
    main()
