"""SmolVLM's tiles, prompts and tower are transformers'."""

import numpy as np
import pytest
import torch

from lanewise import Engine, ModelError
from lanewise.families.idefics3.images import Processor
from tests.families.idefics3.models import PIXELS, tiny_idefics3
from tests.support.images import asking, noise, reference_logprobs, seeing_reference
from tests.support.parity import TOLERANCE


def their_processor(**changes):
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    return Idefics3ImageProcessorPil(**PIXELS | changes)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_idefics3(tmp_path_factory.mktemp("model"), chat=True)


@pytest.mark.parametrize(("longest", "splits"), [(192, True), (150, True), (64, True), (192, False)])
def test_the_tiles_are_transformers(longest, splits):
    theirs = their_processor(
        size={"longest_edge": longest}, do_image_splitting=splits, do_rescale=False, do_normalize=False
    )
    for size in [(64, 64), (300, 200), (99, 301), (500, 9), (1, 1), (193, 191), (130, 390)]:
        pixels, texts = Processor(64, 4, longest, splits).fit(image := noise(*size))
        expected = theirs([image], input_data_format="channels_last", return_tensors="np")["pixel_values"][0]
        assert np.array_equal(pixels, expected.transpose(0, 2, 3, 1))
        assert len(texts) == len(pixels) + 1


def test_a_reply_to_two_images_has_the_prompt_and_the_logprobs_of_transformers(folder, device):
    from transformers import Idefics3Processor, PreTrainedTokenizerFast

    images = [noise(300, 150), noise(40, 200, seed=1)]
    with Engine(folder, device=device, context=512, parallel=1, no_drafts=True) as engine:
        reply = engine.generate(asking(images[0], "and", images[1], "What?"), max_tokens=12, ignore_eos=True)
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    theirs = Idefics3Processor(their_processor(), tokenizer, image_seq_len=4)
    inputs = theirs(text="User:<image>and<image>What?<|im_end|>\nAssistant:", images=images, return_tensors="pt")
    assert reply.prompt_token_ids == inputs["input_ids"][0].tolist()
    expected = reference_logprobs(seeing_reference(folder), reply, pixel_values=inputs["pixel_values"])
    torch.testing.assert_close(
        torch.tensor(reply.logprobs), expected, rtol=0, atol=TOLERANCE if device == "cpu" else 0.05
    )


def test_a_limit_on_an_images_tokens_shrinks_its_grid(folder):
    for most, tiles in ((19, 1), (20, 5)):
        with Engine(folder, device="cpu", context=256, parallel=1, no_drafts=True, image_max_tokens=most) as engine:
            prompt = engine.tokenizer.decode(engine.tokenizer.encode(asking(noise(300, 300))))
            assert prompt.count("<image>") == 4 * tiles
    with pytest.raises(ModelError, match="an image takes at least 4 tokens"):
        Engine(folder, device="cpu", image_max_tokens=3)
