"""What a DFlash2 computes, against a float64 reference, and the trees that its selector grows."""

import numpy as np
import pytest
import torch

from lanewise.core.drafters.candidates import WIDTH, Confidence, leanings
from lanewise.core.lanes.drafts import Prices, walk
from lanewise.core.messages.request import Request, Sampling
from lanewise.core.model import matrices_of
from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble
from lanewise.core.weights.checkpoint import TensorInfo
from lanewise.core.weights.formats import BF16, Q4_0, Q8_0
from lanewise.verify.tracing import rescheduled
from tests.families.qwen35.drafter_reference import weights_in
from tests.families.qwen35.drafters import rounded
from tests.families.qwen35.models import tiny_qwen35
from tests.families.ricursive.models import tiny_ricursive
from tests.support.dflash2 import OWN, dflash2_guess, tiny_dflash2
from tests.support.files import edited, refused
from tests.support.kernels import randn
from tests.support.models import VOCAB, random_tokens
from tests.support.networks import Pair, assert_close, guesses, tapped

CONTEXTS = [30 * randn(length, 2 * 128, seed=length) for length in (1, 60, 131)]
ANCHORS = [5, 17, 201]
TURNING = {"no_rope_layers": []}


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    return {
        "ricursive": tiny_ricursive(tmp_path_factory.mktemp("a")),
        "qwen35": tiny_qwen35(tmp_path_factory.mktemp("b")),
    }


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    path = tiny_dflash2(tmp_path_factory.mktemp("drafter"), as_gguf=True)
    return {"gguf": path, "safetensors": path.parent}


@pytest.fixture(scope="module")
def pair(targets, ops):
    return Pair(targets["ricursive"], ops)


def assert_follows(network, weights, **changes):
    expected = [dflash2_guess(weights, *case, **changes) for case in zip(CONTEXTS, ANCHORS, strict=True)]
    assert_close(network.ops, guesses(network, CONTEXTS, ANCHORS), torch.stack(expected))


@pytest.mark.parametrize(
    ("family", "form", "settings", "changes"),
    [
        ("ricursive", "safetensors", {}, {}),
        ("ricursive", "safetensors", {"no_rope_layers": None}, TURNING),
        ("ricursive", "gguf", {}, {}),
        ("ricursive", "gguf", {"dflash.attention.rope_pattern": [False, True]}, {"no_rope_layers": [0]}),
        ("ricursive", "gguf", {"dflash.attention.context_window": 50}, {"context": 50}),
        ("qwen35", "safetensors", {}, {}),
        ("qwen35", "gguf", {}, TURNING),
    ],
)
def test_streams_that_draft_together_follow_the_reference(targets, files, ops, family, form, settings, changes):
    network = Pair(targets[family], ops).drafter(edited(files[form], settings))
    assert_follows(network, weights_in(targets[family], files["safetensors"]), **changes)


@pytest.mark.parametrize(("bits", "form"), [(8, Q8_0), (4, Q4_0)])
def test_bits_quantise_its_own_matrices_but_not_the_codebooks(pair, targets, files, bits, form):
    network, own = pair.drafter(files["safetensors"], bits=bits), weights_in(files["safetensors"])
    borrowed = pair.target.embedding, pair.target.output
    for matrix in matrices_of(network):
        assert [part.format for part in matrix.parts] == [BF16 if matrix in borrowed else form]
    assert torch.equal(network.selector.successors.cpu().double(), own["candidate_selector.successor_codebook"])
    matrices = {name: values for name, values in own.items() if values.ndim == 2}
    assert_follows(network, weights_in(targets["ricursive"]) | own | rounded(matrices, form.name))


def test_a_guesss_children_are_the_selectors_best_after_that_guess(targets, files, monkeypatch):
    by_rank = 0.6 * 0.3 ** np.arange(WIDTH)  # a random drafter's own beliefs would keep its trees shallow
    monkeypatch.setattr(Confidence, "chances", lambda _, own: np.broadcast_to(by_rank, own.beliefs.shape))
    source = Options(str(targets["ricursive"]), drafter=str(files["gguf"]), device="cpu", context=64, budget=60)
    lanes, streams = assemble(source), {}
    drafter, weights = lanes.scheduler.drafters[-1], weights_in(targets["ricursive"], files["safetensors"])
    served = rescheduled(lanes, [drafter])
    for index, temperature in enumerate((0, 1, 0.5)):
        served.submit(index, Request(tuple(random_tokens(9 + index, index)), Sampling(index, temperature)))
    served.advance(lambda stream, *_: streams.setdefault(stream.id, stream))
    depths = dict(zip(streams.values(), (31, 31, 2), strict=True))

    for stream, forest in drafter.propose(depths, Prices(1.0, 0.0)).items():
        *prompt, anchor = stream.tokens
        guessed = dflash2_guess(weights, tapped(lanes.runner.model, prompt, drafter.taps), anchor)
        levels, families = {None: 0}, [(anchor, 0, forest)]
        for node, parent in walk(forest):
            levels[node] = levels[parent] + 1
            families += [(node.token, levels[node], node.children)] * bool(node.children)
        assert max(levels.values()) == min(depths[stream], OWN["block_size"] - 1)
        assert len({level for _, level, _ in families}) < len(families)  # several guesses at one token have children
        for token, level, children in families:
            logits, ids = guessed[level, :VOCAB].topk(OWN["selector_top_k"])
            before, after = (weights[f"candidate_selector.{side}cessor_codebook"] for side in ("prede", "suc"))
            scores, places = (logits + after[ids] @ (before[token] * guessed[level, VOCAB:])).topk(WIDTH)
            tokens = ids[places].numpy()
            scores = scores.numpy() + leanings([(stream.request.sampling, len(prompt) + level)])(tokens[None])[0]
            assert [child.token for child in children] == tokens[np.argsort(-scores)][: len(children)].tolist()


@pytest.mark.parametrize(
    ("form", "settings", "tensors", "cause"),
    [
        ("safetensors", {"no_rope_layers": [1, 1]}, {}, "no_rope_layers must list different layers from 0 to 1"),
        ("safetensors", {"no_rope_layers": [2]}, {}, "no_rope_layers must list"),
        ("safetensors", {"num_target_layers": 80}, {}, "for a target of 80 layers, not 3"),
        ("safetensors", {"output_multiplier": 2}, {}, "scaling the logits is not supported"),
        ("safetensors", {}, {"layers.1.mlp_conv.base_kernel": None}, "layers.1.mlp_conv.base_kernel is missing"),
        ("gguf", {"dflash.selector_top_k": 500}, {}, "among 500 candidates is not supported"),
        ("gguf", {"dflash.attention.rope_pattern": [True]}, {}, "rope_pattern must be a list of 2"),
        ("gguf", {}, {"selector_predecessor.weight": (400, 32)}, "for a target of 400 tokens, not 384"),
        ("gguf", {}, {"selector_successor.weight": (384, 16)}, r"selector_successor.weight has the shape \[384, 16\]"),
        ("gguf", {}, {"blk.0.attn_conv_proj.weight": (42, 128)}, "cannot cut 128 columns into 7 groups"),
        ("gguf", {}, {"blk.0.attn_gate.weight": (4, 128)}, "attn_gate.weight cannot be used"),
    ],
)
def test_a_drafter_that_does_not_belong_is_refused_by_name(pair, files, form, settings, tensors, cause):
    infos = {name: shape and TensorInfo(BF16, shape) for name, shape in tensors.items()}
    with refused(cause):
        pair.drafter(edited(files[form], settings, infos))
