"""Pictures to send, and what turns a tiny text model into one that sees them."""

import base64
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.support.chat_models import CONTROL, MARKERS, chat_backend


def noise(width: int, height: int, seed: int = 0) -> Image.Image:
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def file_of(image: Image.Image, kind: str = "PNG", **options: Any) -> bytes:
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def url_of(image: Image.Image | bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(image if isinstance(image, bytes) else file_of(image)).decode()


def parts(*given: Image.Image | bytes | str) -> list[dict]:
    return [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": url_of(part)}}
        for part in given
    ]


def asking(*given: Image.Image | bytes | str) -> list[dict]:
    return [{"role": "user", "content": parts(*given)}]


def add_chat(folder: Path, template: str, control: Sequence[str]) -> list[int]:
    """Writes a tokenizer with these further control tokens, and returns their ids."""
    backend = chat_backend((*control, *CONTROL), MARKERS)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
    (folder / "chat_template.jinja").write_text(template, "utf-8")
    return [backend.token_to_id(token) for token in control]


def add_random_tower(folder: Path, config: Any, prefix: str, pixels: dict) -> Path:
    """Moves a tiny model's decoder under `prefix`, and gives it the rest of this config's model, at random."""
    from transformers import AutoModelForImageTextToText

    file, generator = folder / "model.safetensors", torch.Generator().manual_seed(1)
    tensors = {name.replace("model.", prefix): values.clone() for name, values in load_file(file).items()}
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(config)
    for name, parameter in model.named_parameters():
        if not name.startswith((prefix, "lm_head.")):
            values = torch.randn(parameter.shape, generator=generator)
            if values.ndim == 1:
                values = 0.2 * values + name.endswith("weight")
            elif "pos" not in name:
                values *= values[0].numel() ** -0.5
            tensors[name] = values.bfloat16()
    save_file(tensors, file)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
    return folder


def seeing_reference(folder: Path) -> Any:
    from transformers import AutoModelForImageTextToText

    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


def reference_logprobs(model: Any, reply: Any, **inputs: Any) -> torch.Tensor:
    """Of a reply's tokens after its prompt, by transformers."""
    with torch.no_grad():
        logits = model(torch.tensor([reply.prompt_token_ids + reply.token_ids]), use_cache=False, **inputs).logits[0]
    logprobs = logits[len(reply.prompt_token_ids) - 1 : -1].log_softmax(1)
    return logprobs[range(len(reply.token_ids)), reply.token_ids]
