"""The requests that a drafter learns from, and those that it is measured on."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.resources import files
from itertools import count

from lanewise.bench.prompts import parse_prompts
from lanewise.core.errors import RequestError, SetupError
from lanewise.core.messages.defaults import Defaults
from lanewise.core.messages.protocol import Report
from lanewise.core.messages.request import Request, Sampling
from lanewise.core.options import Options
from lanewise.core.text.chat import Chat
from lanewise.core.text.prompts.caps import common_length
from lanewise.core.text.prompts.prompt import encode_chat, encode_prompt, required
from lanewise.core.text.tokenizer import Tokenizer
from lanewise.training.prompt_file import Line, PromptFile

OWN_PROMPT_TOKENS = 256  # beside the template's

_GREEDY_SHARE = 0.7  # of the replies to prompts that are new, unless a temperature is given
_TEMPERATURE, _TOP_P = 0.7, 0.95
_RANDOM_TOKENS = 8  # in a prompt for a model without a tokenizer
_NAMED_SKIPS = 10


@dataclass(frozen=True)
class Question:
    """A request whose reply is the rest of a user's message."""

    request: Request
    then: Callable[[Sequence[int]], Request | None]  # from that reply to the request for the answer


class Encoder:
    """Makes requests of prompts as serving would: with the model's template, and the default for thinking."""

    def __init__(self, tokenizer: Tokenizer | None, options: Options) -> None:
        self.tokenizer, self._defaults = tokenizer, Defaults(options)

    def request(self, prompt: str | Chat, context: int | None = None) -> Request:
        """A greedy one. A text is a user's message, or stands as it is if the model has no template."""
        tokenizer, greedy = required(self.tokenizer, "--prompts"), Sampling(0, temperature=0)
        if isinstance(prompt, str) and not tokenizer.chat_template:
            return Request(encode_prompt(tokenizer, prompt, context), greedy)
        chat = Chat([{"role": "user", "content": prompt}]) if isinstance(prompt, str) else prompt
        encoded = encode_chat(tokenizer, self._defaults.chat(chat), context)
        return Request(encoded.tokens, greedy, checkpoints=encoded.checkpoints, ends=tokenizer.markup.ends)

    def frame(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The tokens before and after the text of a lone question."""
        if self.tokenizer is None:
            return (), ()
        one, other = (self.request(text).prompt for text in ("A", "7"))
        return one[: common_length(one, other)], one[len(one) - common_length(one[::-1], other[::-1]) :]


class Prompts:
    """Prompts for one run. Runs with other seeds get others, or the same in another order."""

    def __init__(
        self, encoder: Encoder, vocab: int, context: int, temperature: float | None, seed: str, warn: Report
    ) -> None:
        self._encoder, self._vocab, self._context, self._temperature = encoder, vocab, context, temperature
        self._rng, self._warn = random.Random(seed), warn
        self._skipped, self._last_fault = 0, ""

    def own(self, question_tokens: int) -> Iterator[Request | Question]:
        """The target writes a user's message from an opening, as in Magpie, and then answers it."""
        if (tokenizer := self._encoder.tokenizer) is None:
            while True:
                yield Request(self._random(self._rng), self._sampling(new=True))
        (before, after), ends = self._encoder.frame(), tokenizer.markup.ends
        openings = [tuple(tokenizer.encode(text, special_tokens=False)) for text in _openings()]
        needed = len(before) + max(map(len, openings)) + len(after) + 16
        if needed > self._context:
            raise SetupError(
                f"a context of {self._context} is too short for the model's own prompts; it needs {needed}"
            )
        question_tokens = min(question_tokens, (self._context - needed) // 2 + 4)
        held_out = {hash(request.prompt) for kind in self.held_out(None).values() for request in kind}
        asked: set[int] = set()

        def answer(start: tuple[int, ...], rest: Sequence[int]) -> Request | None:
            prompt = (*start, *(token for token in rest if token not in tokenizer.stop_ids), *after)
            new = hash(prompt) not in asked
            asked.add(hash(prompt))
            return None if hash(prompt) in held_out else Request(prompt, self._sampling(new), ends=ends)

        while True:
            start, sampling = before + self._rng.choice(openings), Sampling(self._rng.getrandbits(63), top_p=_TOP_P)
            request = Request(start, sampling, question_tokens, min_tokens=2, stop=("\n\n",), ends=ends, draft=False)
            yield Question(request, partial(answer, start))

    def of_file(self, file: PromptFile) -> Iterator[Request]:
        """Each prompt in turn, and then all of them again for sampled replies."""
        usable = [(line, index) for line in file.training for index in range(len(line.ends))]
        for turn in count():
            self._rng.shuffle(waiting := usable)
            usable = []
            for line, index in waiting:
                if request := self._of_line(file, line, index):
                    usable.append((line, index))
                    yield replace(request, sampling=self._sampling(new=not turn))
            if not usable:
                raise SetupError(f"none of the prompts in {file.name} can be used: {self._last_fault}")

    def held_out(self, file: PromptFile | None) -> dict[str, list[Request]]:
        """Greedy requests that no run trains on, by kind: some of the file's, or else built-in ones."""
        if file and (own := [self._of_line(file, line, len(line.ends) // 2) for line in file.held_out]) and any(own):
            return {"held out": [request for request in own if request]}
        if self._encoder.tokenizer is None:
            rng = random.Random("held out")
            return {"random": [Request(self._random(rng), Sampling(0, temperature=0)) for _ in range(4)]}
        kinds = parse_prompts(files(__package__).joinpath("held_out.jsonl").read_text("utf-8"), "the built-in prompts")
        return {
            kind: [request for request in map(self._encoder.request, texts) if len(request.prompt) < self._context]
            for kind, texts in kinds.items()
        }

    def _of_line(self, file: PromptFile, line: Line, index: int) -> Request | None:
        """None for a prompt that is too long, or that the template refuses."""
        try:
            request = self._encoder.request(line.prompt(index), self._context)
            request.check(self._vocab, self._context - 1)  # a sample needs a reply of two tokens
        except RequestError as error:
            self._skipped, self._last_fault = self._skipped + 1, f"line {line.number}: {error}"
            if self._skipped <= _NAMED_SKIPS:
                last = "; any more are skipped in silence" * (self._skipped == _NAMED_SKIPS)
                self._warn(f"Skipping a prompt in line {line.number} of {file.name}: {error}{last}")
            return None
        return request

    def _sampling(self, new: bool) -> Sampling:
        """A prompt's second greedy reply would teach nothing."""
        seed = self._rng.getrandbits(63)
        if self._temperature is not None:
            return Sampling(seed, self._temperature)
        return Sampling(seed, 0) if new and self._rng.random() < _GREEDY_SHARE else Sampling(seed, _TEMPERATURE)

    def _random(self, rng: random.Random) -> tuple[int, ...]:
        return tuple(rng.choices(range(self._vocab), k=max(min(_RANDOM_TOKENS, self._context // 2), 1)))


def _openings() -> list[str]:
    lines = files(__package__).joinpath("openings.txt").read_text("utf-8").splitlines()
    return [line for line in lines if line and not line.startswith("#")]
