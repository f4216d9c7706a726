"""The pieces of the plain decoder that no built-in family uses."""

from dataclasses import replace

import pytest
from transformers import GraniteConfig

from lanewise.core import family
from lanewise.core.model.plain import Config, PlainDecoder, PlainLoader
from tests.support.models import SIZES, make_tiny, random_tokens, reference_logits
from tests.support.parity import assert_logits_match

TOKENS = random_tokens(40)
FACTORS = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.5, "logits_scaling": 2.0}


@pytest.mark.parametrize("tied", [False, True])
def test_scales_and_a_forward_of_its_own_make_another_architecture(tmp_path, monkeypatch, tied):
    heads = []

    class Watched(PlainDecoder):
        def head(self, x):
            heads.append(x)
            return super().head(x)

    class Loader(PlainLoader):
        model = Watched

    def load(checkpoint, ops):
        config = Config.read(checkpoint, scaled=True)
        embedding, attention, residual, logits = map(checkpoint.settings.number, FACTORS)
        scales = {"token_embd.weight": embedding, "attn_q.weight": attention * config.decoder.head_size**0.5}
        scales |= {"attn_output.weight": residual, "ffn_down.weight": residual, "output.weight": 1 / logits}
        return Loader(replace(config, scales=scales)).load(checkpoint, ops)

    monkeypatch.setattr(family, "families", lambda: (family.Family("granite", (), ("granite",), load),))
    make_tiny(tmp_path, GraniteConfig(**SIZES | FACTORS | {"tie_word_embeddings": tied}), 0, None)
    assert_logits_match(tmp_path, TOKENS, reference_logits(tmp_path, TOKENS))
    assert heads
