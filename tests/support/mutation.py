"""Seeded damage to JSON values: mostly right, and wrong in a place or two."""

import copy
import os

CASES = int(os.environ.get("FUZZ_CASES", 200))
ODD = [
    *(None, True, False, 0, -1, 1, 7, 2**31, 2**63, -(2**70), 10**400, 0.5, -1e308, float("nan"), float("inf")),
    *("", " ", "a", "\0", "\ud83d", "é\r\n", "{", "{}", "[1]", "<|im_end|>", "{{ 7 }}", "#", "(" * 300, "x" * 5000),
    *([], [[]], [None], [1, "a"], [{}], {}, {"": ""}, {"type": None}, {"type": []}, {"$ref": "#"}),
]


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
