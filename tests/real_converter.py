"""Converts families' tiny models with llama.cpp's converter, and compares the files' logits with the reference's.

    python -m tests.real_converter LLAMA_CPP_SOURCE FAMILY ...

The tests write their GGUFs themselves. This shows that they have the layout right.
"""
# ruff: noqa: E402

import json
import sys
import tempfile
from pathlib import Path

sys.path[1:1] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]  # its own `gguf`, before ours is imported

import gguf
import torch
from conversion import get_model_class

from lanewise import Engine, LanewiseError
from lanewise.core.family import families
from tests.families.granite.models import publish
from tests.families.qwen35.models import seeing_qwen35
from tests.support.images import asking, noise
from tests.support.models import VOCAB, random_tokens, reference_model
from tests.support.parity import TOLERANCE, logits_of
from tests.support.suite import models_of

TOKENS = random_tokens(150)
BEYOND_GGUF = {"gemma3-tiny", "gemma3-tied"}  # the converter drops their scale of attention and kinds of layer
UNUSED_TOKENIZER = {"model": {"vocab": [""] * VOCAB}, "added_tokens": []}  # the converter counts a Gemma's tokens


def converted(folder):
    published = reference_model(folder, torch.float32, "cpu")
    folder = folder / "published"
    published.save_pretrained(folder)  # under the names that releases have
    if published.config.model_type == "granitemoe":
        publish(folder)
    (folder / "tokenizer.json").write_text(json.dumps(UNUSED_TOKENIZER))
    kind = get_model_class(type(published).__name__)
    kind.no_mtp = True  # a tiny model has no such head
    model = kind(folder, gguf.LlamaFileType.ALL_F32, folder / "converted.gguf")
    model = getattr(model, "impl", model)
    model.set_vocab = lambda: model.gguf_writer.add_tokenizer_model("none")  # a tiny model has no tokenizer
    model.write()
    return model.fname_out


def matches(models, make, folder):
    expected = models.reference(make(folder), TOKENS)
    try:
        difference = float((logits_of(converted(folder), TOKENS) - expected).abs().max())
    except LanewiseError as error:
        print(f"{folder.name}: {error}")
        return False
    print(f"{folder.name}: logits differ by at most {difference:.1g}")
    return difference <= TOLERANCE


def mmproj_matches(folder):
    """A converted tower gives the reply of its safetensors, which the tests hold to transformers."""
    seeing_qwen35(folder)
    kind = get_model_class("Qwen3_5ForConditionalGeneration", mmproj=True)
    (model := kind(folder, gguf.LlamaFileType.ALL_F32, folder / "mmproj.gguf")).write()
    logprobs = []
    for mmproj in (None, model.fname_out):
        with Engine(folder, mmproj=mmproj, device="cpu", context=512, parallel=1, no_drafts=True) as engine:
            logprobs.append(torch.tensor(engine.generate(asking(noise(300, 200), "What?"), max_tokens=20).logprobs))
    print(f"qwen35-mmproj: logprobs differ by at most {(difference := float(torch.sub(*logprobs).abs().max())):.1g}")
    return difference <= TOLERANCE


def main(*names):
    with tempfile.TemporaryDirectory() as scratch:
        results = [
            matches(models, make, Path(scratch) / f"{family.name}-{name}")
            for family in families()
            if family.name in names and (models := models_of(family))
            for name, make in models.makers(models.variants, models.state_variants).items()
            if f"{family.name}-{name}" not in BEYOND_GGUF
        ]
        results += [mmproj_matches(Path(scratch) / "mmproj")] if "qwen35" in names else []
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[2:]))
