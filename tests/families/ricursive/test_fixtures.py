"""The target and its drafter, against values from their makers' code, and the shapes against their releases."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from lanewise import Engine
from lanewise.core.drafters import dflash2
from lanewise.core.drafters.candidates import Confidence
from lanewise.core.drafters.dflash.config import Config as StackConfig
from lanewise.core.family import open_synthetic
from lanewise.core.kernels.devices import ops_for
from lanewise.core.lanes.drafts import Prices
from lanewise.core.messages.request import Request, Sampling
from lanewise.core.options import Options
from lanewise.core.startup.assembly import assemble
from lanewise.families.ricursive.config import Config
from lanewise.families.ricursive.drafter import DEFAULTS, TRAINING
from lanewise.families.ricursive.shapes import DFLASH2_65B, RIPPLE_65B
from lanewise.verify.tracing import rescheduled
from tests.support.models import FIXTURES
from tests.support.networks import Pair, guesses, tapped

pytestmark = pytest.mark.skipif(not FIXTURES.exists(), reason="the fixtures are not beside this checkout")

FOLDER = FIXTURES / "ricursive"
TARGET, DRAFTER = FOLDER / "tiny-hf", FOLDER / "tiny-dflash2"


def recorded(folder):
    with np.load(folder / "expected.npz") as arrays:
        return {key: torch.from_numpy(values) for key, values in arrays.items()}


def assert_near(got, expected):
    torch.testing.assert_close(torch.as_tensor(got), expected, rtol=0, atol=1e-4)


def test_the_target_gives_the_publishers_logits_and_continuation():
    case = recorded(FOLDER)
    prompt, greedy = case["tokens"].tolist(), case["greedy"].tolist()
    with Engine(str(TARGET), device="cpu", context=64, parallel=1) as engine:
        assert engine.generate(prompt, max_tokens=len(greedy), temperature=0).token_ids == greedy
        logits = engine.logits(prompt + greedy[:-1])
    assert_near(logits[: len(prompt)], case["logits"])
    assert_near(logits[len(prompt) - 1 :], case["decode_logits"])


def test_the_drafter_gives_its_makers_logits_candidates_and_scores():
    case, pair = recorded(DRAFTER), Pair(TARGET, ops_for("cpu"))
    network = pair.drafter(DRAFTER)
    assert_near(tapped(pair.target, case["tokens"].tolist(), network.taps), case["features"])
    for index, length in enumerate(case["anchors"].tolist()):
        anchor = case["tokens"][length : length + 1]
        (guessed,) = guesses(network, [case["features"][:length]], anchor.tolist())
        assert_near(guessed[:, : pair.target.vocab], case["logits"][index])
        (ids,), (scores,) = network.selector.scores(guessed, anchor)
        before = 0
        for row, (ascending, order) in enumerate(zip(*ids.sort(), strict=True)):
            assert ascending.tolist() == case["candidates"][index, row].tolist()
            assert_near(scores[row, before, order], case["scores"][index, row])
            before = scores[row, before].argmax()
            assert ids[row, before] == case["drafts"][index, row]


def test_the_first_branch_of_each_served_tree_is_the_recorded_chain(monkeypatch):
    monkeypatch.setattr(Confidence, "chances", lambda _, own: 1.0 * (own.beliefs == own.beliefs[:, :1]))  # all trust
    case, streams = recorded(DRAFTER), {}
    lanes = assemble(Options(str(TARGET), drafter=str(DRAFTER), device="cpu", context=64, parallel=4))
    served = rescheduled(lanes, lanes.scheduler.drafters[-1:])
    for index, length in enumerate(case["anchors"].tolist()):
        *prompt, anchor = case["tokens"][: length + 1].tolist()
        served.submit(index, Request(tuple(prompt), Sampling(0, 0, logit_bias={anchor: 100})))
    served.advance(lambda stream, *_: streams.setdefault(stream.id, stream))
    forests = lanes.scheduler.drafters[-1].propose(dict.fromkeys(streams.values(), 31), Prices(1.0, 0.0))
    for index, chain in enumerate(case["drafts"].tolist()):
        forest = forests[streams[index]]
        for token in chain:
            assert forest[0].token == token
            forest = forest[0].children


def released(name, synthetic):
    return replace(synthetic, dialect="hf", metadata=json.loads((FOLDER / "release" / name).read_text()))


def test_the_synthetic_target_has_the_releases_settings():
    synthetic = open_synthetic("ripple-65b-nvfp4", torch.device("cpu"))
    assert Config.from_hf(released("config.json", synthetic)) == Config.from_gguf(synthetic) == RIPPLE_65B


def test_the_synthetic_drafter_has_the_releases_settings():
    synthetic = open_synthetic("ripple-65b-dflash2", torch.device("cpu"))
    release = released("dflash2-config.json", synthetic)
    stack = StackConfig.from_hf(release, DFLASH2_65B.stack, 80, DEFAULTS)
    assert StackConfig.from_gguf(synthetic, DFLASH2_65B.stack, 80, DEFAULTS) == replace(
        stack, target_layers=None, vocab=None
    )
    own = dflash2.config.Config
    assert own.from_gguf(synthetic, stack, TRAINING) == own.from_hf(release, stack, TRAINING)
