from pathlib import Path
from typing import Any

import torch

from tests.families.llama.models import tiny_llama
from tests.support.chat_models import CHAT_VOCAB
from tests.support.images import add_chat, add_random_tower, seeing_reference
from tests.support.models import SIZES, reference_logits
from tests.support.suite import Models

TOWER = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 96}
TOWER |= {"patch_size": 8, "image_size": 64}
PIXELS = {"size": {"longest_edge": 192}, "max_image_size": {"longest_edge": 64}}
PIXELS |= {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.5, 0.4]}
TILES = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
TEMPLATE = (  # it would show nothing of content that is a string
    "{% for m in messages %}{{ m.role | capitalize }}: {% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


def tiny_idefics3(folder: Path, *, gguf: bool = False, chat: bool = False, **config: Any) -> Path:
    """llama.cpp writes its decoder as a Llama, without the tower."""
    from transformers import Idefics3Config

    config |= {"vocab_size": CHAT_VOCAB} if chat else {}
    path = tiny_llama(folder, gguf=gguf, **config)
    if gguf:
        return path
    control = ("<image>", "<fake_token_around_image>", "<global-img>", *TILES)
    slot = add_chat(folder, TEMPLATE, control)[0] if chat else 0
    text = SIZES | config | {"model_type": "llama"}
    whole = Idefics3Config(text_config=text, vision_config=TOWER, scale_factor=4, image_token_id=slot, pad_token_id=0)
    return add_random_tower(folder, whole, "model.text_model.", PIXELS)


def reference(path: Path, tokens: list[int]) -> torch.Tensor:
    if path.is_file():
        return reference_logits(path, tokens)
    with torch.no_grad():
        return seeing_reference(path)(torch.tensor([tokens]), use_cache=False).logits[0]


MODELS = Models(tiny_idefics3, reference=reference)
