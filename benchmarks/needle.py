"""What prompt compression costs in recall: one sentence is hidden in a long text, and the model is asked about it.

    python benchmarks/needle.py --target HuggingFaceTB/SmolLM2-135M-Instruct --samples 10 --tokens 3000

The scorer is the target, unless --prefill-drafter names another. The exit status is 1 if compression, with dense or
sparse scoring, keeps less than 90% of the recall of the whole prompt.
"""

import random
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Annotated
from unittest.mock import patch

import numpy as np
import typer

from lanewise import Engine, LanewiseError
from lanewise.core.compression import selection, sparse

CHARACTERS = 4.3  # in a token of the filler
OWNERS = ["Marta", "Oliver", "Priya", "Tomas", "Helen", "Kenji", "Amara", "Victor"]
THINGS = ["garden shed", "wine cellar", "bicycle lock", "hotel safe", "boat house", "attic door", "music room"]
NEEDLE = "The secret code for {owner}'s {thing} is {code}."
QUOTING = "What is the secret code for {owner}'s {thing}?"
REWORDED = "Which number does {owner} need to open the {thing}?"  # shares no four tokens with the needle


@dataclass(frozen=True)
class Sample:
    text: str
    facts: dict[str, str]

    def messages(self, question: str) -> list[dict[str, str]]:
        return [{"role": "user", "content": f"{self.text}\n\n{question.format(**self.facts)}"}]


def samples_of(count: int, tokens: int) -> Iterator[Sample]:
    """The filler is the prose of Python's language reference, no paragraph twice. Depths are evenly spread."""
    paragraphs = (" ".join(text.split()) for topic in topics.values() for text in topic.split("\n\n"))
    prose = list(dict.fromkeys(text for text in paragraphs if re.fullmatch(r"[A-Z][^|>=]{100,}\.", text)))
    for index in range(count):
        rng = random.Random(index)
        first = rng.randrange(len(prose))
        filler = prose[first:] + prose[:first]
        filler = filler[: np.searchsorted(np.cumsum([len(text) for text in filler]), CHARACTERS * tokens)]
        facts = {"owner": rng.choice(OWNERS), "thing": rng.choice(THINGS), "code": str(rng.randrange(10**4, 10**5))}
        filler.insert(int((index + 0.5) / count * len(filler)), NEEDLE.format(**facts))
        yield Sample("\n\n".join(filler), facts)


@contextmanager
def sparse_scoring(most: int) -> Iterator[None]:
    """At any length. Prints how much of the causal attention that skipped."""
    choose, counts = sparse.choose_blocks, np.zeros(2)

    def counted(queries, means, dense):
        seen = choose(queries, means, dense)
        counts[:] += int(seen.sum()), int(choose(queries, means, range(means.shape[1])).sum())
        return seen

    with patch.multiple(sparse, SPARSE_FROM=0, MOST=most, choose_blocks=counted):
        yield
    print(f"  {1 - counts[0] / counts[1]:.0%} of the blocks were skipped")


def recall(label: str, engine: Engine, samples: list[Sample], question: str) -> int:
    replies = [engine.generate(sample.messages(question), max_tokens=32, cache=False) for sample in samples]
    hits = sum(sample.facts["code"] in reply.text for sample, reply in zip(samples, replies, strict=True))
    line = f"{label}: {hits} of {len(samples)}"
    if cuts := [reply.compression for reply in replies if reply.compression]:
        whole, kept = np.mean([(cut.prompt_tokens, cut.kept_tokens) for cut in cuts], 0)
        line += f", reading {kept:,.0f} of {whole:,.0f} tokens"
    print(line, flush=True)
    return hits


def main(
    target: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    prefill_drafter: str | None = None,
    device: str = "auto",
    samples: Annotated[int, typer.Option(min=1)] = 10,
    tokens: Annotated[int, typer.Option(min=1500, max=35_000, help="Of each prompt, roughly.")] = 3000,
    keep_ratio: float = 0.25,
    blocks: Annotated[int, typer.Option(min=6, help="The most that a block sees in sparse scoring.")] = 8,
    whole: Annotated[bool, typer.Option(help="Also read the whole prompts, which must fit the context.")] = True,
    harder: Annotated[bool, typer.Option(help="Also without the 4-gram rule, and with reworded questions.")] = True,
) -> None:
    """Measure the recall of a needle in a haystack, with and without prompt compression."""
    haystacks, common = list(samples_of(samples, tokens)), {"device": device, "parallel": 1, "no_drafts": True}
    possible = samples
    if whole:
        with Engine(target, **common) as engine:
            possible = recall("Whole", engine, haystacks, QUOTING)
            if harder:
                recall("Whole, reworded question", engine, haystacks, REWORDED)
    lossy = {"prefill_drafter": prefill_drafter or target, "prefill_keep_ratio": keep_ratio}
    with Engine(target, prefill_compression="always", **lossy, **common) as engine:
        dense = recall("Compressed", engine, haystacks, QUOTING)
        with sparse_scoring(blocks):
            forced = recall("Compressed, sparse scoring", engine, haystacks, QUOTING)
        if harder:
            with patch.object(selection, "_echoes", lambda chunks: np.zeros(len(chunks.sizes))):
                recall("Compressed, no 4-gram rule", engine, haystacks, QUOTING)
            recall("Compressed, reworded question", engine, haystacks, REWORDED)
    raise typer.Exit(min(dense, forced) < 0.9 * possible or not possible)


if __name__ == "__main__":
    try:
        typer.run(main)
    except LanewiseError as error:
        sys.exit(f"error: {error}")
