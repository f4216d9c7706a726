"""Holds the tokenizers to llama.cpp's own test files: each ggml-vocab-*.gguf, with its texts and their ids.

python benchmarks/tokens_beside_llama_cpp.py LLAMA_CPP/models
"""

import sys
from pathlib import Path

from lanewise.core.errors import ModelError
from lanewise.core.text.tokenizer import load_tokenizer
from lanewise.core.weights.source import open_checkpoint

_SEPARATOR = "\n__ggml_vocab_test__\n"


def cases(file: Path) -> list[tuple[str, list[int]]]:
    texts, ids = (file.with_name(f"{file.name}.{ending}") for ending in ("inp", "out"))
    if not texts.exists():
        return []
    expected = [[int(token) for token in line.split()] for line in ids.read_text().splitlines()]
    return list(zip(texts.read_bytes().decode().removesuffix(_SEPARATOR).split(_SEPARATOR), expected, strict=True))


def main(folder: Path) -> int:
    """The number of texts whose ids differ."""
    differing = 0
    for file in sorted(folder.glob("ggml-vocab-*.gguf")):
        try:
            tokenizer = load_tokenizer(open_checkpoint(str(file)))
        except ModelError as error:
            print(error)
            continue
        assert tokenizer is not None
        wrong = [text for text, ids in cases(file) if tokenizer.encode(text, special_tokens=False) != ids]
        print(f"{file.stem}: {len(cases(file)) - len(wrong)} of {len(cases(file))} texts agree", *map(ascii, wrong))
        differing += len(wrong)
    return differing


if __name__ == "__main__":
    sys.exit(bool(main(Path(sys.argv[1]))) if sys.argv[1:] else __doc__)
