"""Ways to ask what a grammar takes."""

import numpy as np

from lanewise.core.text.grammars.constraints import Constraint
from lanewise.core.text.grammars.enforcement import text_grammar
from lanewise.core.text.grammars.matcher import Matcher
from lanewise.core.text.grammars.trial import byte_matcher
from tests.support.chat_forms import tokenizer_for
from tests.support.requests import request_for


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def matcher_for(form, chat):
    return Matcher(tokenizer_for(form), request_for(tokenizer_for(form), chat).grammar)


def accepts(form, chat, text):
    tokenizer, matcher = tokenizer_for(form), matcher_for(form, chat)
    for token in [*tokenizer.encode_fragment(text), min(tokenizer.stop_ids)]:
        if not matcher.allows(token):
            return False
        matcher.push(token)
    return True


class Language:
    """The texts that a constraint allows."""

    def __init__(self, kind, source):
        self._start = byte_matcher(text_grammar(Constraint(kind, source, "field")))

    def __contains__(self, text):
        matcher, data = self._start.deep_copy(), list(text.encode())
        return matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting()

    def sample(self, rng, closing=b'"]},', longest=600):
        """A random text, nudged towards the bytes that close its parts. None if it has not ended in time."""
        matcher, data = self._start.deep_copy(), bytearray()
        while len(data) < longest:
            bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")[:255]
            allowed = np.flatnonzero(bits).tolist()
            if matcher.is_accepting() and (not allowed or rng.random() < 0.3):
                return data.decode()
            assert allowed, f"a dead end after {bytes(data)}"
            closers = [byte for byte in closing if byte in allowed]
            data.append(rng.choice(closers if closers and rng.random() < 0.5 else allowed))
            matcher.consume_token(data[-1])
        return None
