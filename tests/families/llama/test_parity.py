from tokenizers import Tokenizer

from tests.support.models import reference_logits, smollm2
from tests.support.parity import assert_logits_match


def test_the_real_smollm2_matches_transformers():
    text = "<|im_start|>user\nWhat is 12 times 34?<|im_end|>\n<|im_start|>assistant\n12 times 34 is 408, or 四百零八."
    tokens = Tokenizer.from_file(str(smollm2() / "tokenizer.json")).encode(text).ids
    assert_logits_match(smollm2(), tokens, reference_logits(smollm2(), tokens))
