"""Seeded damage to JSON values, texts and files: mostly right, and wrong in a place or two."""

import copy
import json
import os
import struct
import traceback

from lanewise.core.errors import LanewiseError

CASES = int(os.environ.get("FUZZ_CASES", 200))
ODD = [
    *(None, True, False, 0, -1, 1, 7, 2**31, 2**63, -(2**70), 10**400, 0.5, -1e308, float("nan"), float("inf")),
    *("", " ", "a", "\0", "\ud83d", "é\r\n", "{", "{}", "[1]", "<|im_end|>", "{{ 7 }}", "#", "(" * 300, "x" * 5000),
    *([], [[]], [None], [1, "a"], [{}], {}, {"": ""}, {"type": None}, {"type": []}, {"$ref": "#"}),
]
SIZES = (1, 2, 3, 4, 8, 16, 24, 32, 48, 64, 128, 256, 4096, 2**31 - 1, 1e-30, 1e30, "yarn", "linear", "sigmoid")
ODD_TEXTS = [*"\0\n\r\t \\\"'é中²٣\ud83d", "", "0", "-1", "9" * 20, "9" * 5000, "(" * 1200, "[" * 1200]


def places(value):
    """Each container inside a value, with one of its keys."""
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        yield value, key
        yield from places(value[key])


def mutated(value, rng, words=()):
    """One to three places are dropped, repeated or wrapped, or get an odd value, another place's or a word."""
    value = copy.deepcopy(value)
    for _ in range(rng.randint(1, 3)):
        if not (found := list(places(value))):
            break
        (container, key), (source, name) = rng.choice(found), rng.choice(found)
        match rng.choice(["drop", "odd", "odd", "other", "word", "word", "wrap", "add"]):
            case "drop":
                del container[key]
            case "odd":
                container[key] = copy.deepcopy(rng.choice(ODD))
            case "other":
                container[key] = copy.deepcopy(source[name])
            case "word":
                container[key] = rng.choice([*words, str(name)])
            case "wrap":
                container[key] = rng.choice([[container[key]], {str(key): container[key]}])
            case "add" if isinstance(container, list):
                container.insert(key, copy.deepcopy(container[key]))
            case "add":
                container[str(rng.choice([*words, name]))] = copy.deepcopy(rng.choice([*ODD, source[name]]))
    return value


def scrambled(text, rng, scraps=()):
    """In one to three places, a few characters give way to nothing, a scrap or another part of the text."""
    for _ in range(rng.randint(1, 3)):
        at, start = rng.randrange(len(text) + 1), rng.randrange(len(text) + 1)
        new = rng.choice(["", text[start : start + rng.randrange(12)], rng.choice([*scraps, *ODD_TEXTS])])
        text = text[:at] + new + text[at + rng.choice([0, 0, 1, 1, 4]) :]
    return text


def odd_byte(data, rng, end=None):
    """One of the first `end` bytes is changed."""
    changed, at = bytearray(data), rng.randrange(end or len(data))
    changed[at] = rng.choice([0, 1, 2, 8, 9, 255, changed[at] ^ 1 << rng.randrange(8)])
    return changed


def odd_gguf(data, rng):
    return odd_byte(data, rng, data.rindex(b".weight") + 40)


def odd_safetensors(data, rng):
    (size,) = struct.unpack_from("<Q", data)
    header = json.dumps(mutated(json.loads(data[8 : 8 + size]), rng, ["F32", "F16", "U8", "I32", "F8_E4M3"])).encode()
    return struct.pack("<Q", len(header)) + header + data[8 + size :]


def rewrite(file, data):
    file.unlink(missing_ok=True)  # an earlier model may still have it mapped
    file.write_bytes(data)


def assert_works_or_refuses(attempt, inputs, refusal=LanewiseError):
    """Each input works or is refused in one line, and some do each. A failure lists every kind of other fault."""
    outcomes, faults = set(), {}
    for number, given in enumerate(inputs):
        try:
            attempt(given)
            outcomes.add("works")
        except Exception as error:
            if isinstance(error, refusal) and len(str(error).splitlines()) == 1:
                outcomes.add("refused")
                continue
            place = traceback.extract_tb(error.__traceback__)[-1]
            fault = f"case {number}: {error!r:.400} in {place.filename}:{place.lineno}, for {given!a:.400}"
            faults.setdefault((type(error), place.filename, place.lineno), fault)
    assert not faults, "\n".join(faults.values())
    assert outcomes == {"works", "refused"}
