"""What `lanewise bench` reports. Its times are for people to judge, not for tests."""

import json

import pytest
from typer.testing import CliRunner

from lanewise.bench.ceilings import measure_ceilings
from lanewise.bench.drafted import Tally
from lanewise.bench.prompts import default_prompts, parse_prompts
from lanewise.bench.workloads import Workloads
from lanewise.commands import app
from lanewise.core.errors import GenerationError, SetupError
from lanewise.core.memory.prefix_cache import PrefixCache
from tests.families.qwen35.drafters import tiny_dflash
from tests.families.qwen35.models import tiny_qwen35
from tests.support.fakes import fake_lanes, request
from tests.support.models import smollm2
from tests.support.ranks import in_threads


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    return str(tiny_qwen35(folder / "target")), str(tiny_dflash(folder / "drafter"))


@pytest.fixture(scope="module")
def ceilings(ops):
    return measure_ceilings(ops)


@pytest.fixture
def bench(device, ceilings, monkeypatch):
    monkeypatch.setattr("lanewise.bench.report.measure_ceilings", lambda ops: ceilings)

    def invoke(*flags):
        return CliRunner().invoke(
            app, ["bench", "--device", device, "--context", "512", *flags], catch_exceptions=False
        )

    return invoke


def test_the_json_holds_every_figure_that_was_asked_for(bench, tiny):
    flags = ["--streams", "1,3", "--rows", "1,33", "--prefill", "300", "--tokens", "4", "--json"]
    figures = json.loads(bench("--target", tiny[0], *flags).stdout)
    assert [row["streams"] for row in figures["decode"]] == [1, 3]
    assert [row["rows"] for row in figures["rounds"]] == [1, 33]
    assert list(figures["prefill"][0]) == ["tokens", "tok_per_s", "share_of_limit"]
    assert figures["memory"]["weight_bytes"] > figures["memory"]["file_bytes"] * 0.99
    assert all(
        str(row["rows"]) not in figures["costs"]["rounds"].get(str(row["streams"]), ())
        for row in figures["untimed_rounds"]
    )


def test_the_tables_name_their_sections(bench, tiny):
    lines = bench("--target", tiny[0], "--prefill", "20", "--tokens", "2", "--repeats", "1").stdout.splitlines()
    assert {"Decode", "Rounds", "Prefill", "Memory", "Round costs in ms, as rows: time", "Untimed rounds"} <= set(lines)
    assert lines[0].startswith("target (real weights) on ")


def test_figures_of_one_rank_are_not_passed_off_as_those_of_all(bench, tiny):
    flags = ["--prefill", "20", "--tokens", "2", "--repeats", "1", "--streams", "1", "--rows", "1"]
    with in_threads():
        text = bench("--target", tiny[0], "--tensor-parallel", "2", "--device", "cpu", *flags).stdout
    assert "in 2 ranks, with the first's limits" in " ".join(text.split())
    assert "first rank peak" in text


def test_simulated_drafts_are_accepted_as_often_as_they_survive(bench, tiny):
    flags = ["--drafter", tiny[1], "--survival", "1,0", "--streams", "2", "--tokens", "60", "--json"]
    always, never = json.loads(bench("--target", tiny[0], *flags).stdout)["simulated_acceptance"]
    assert always["tokens_a_round"] == pytest.approx(always["rows_a_stream"], abs=0.06)  # one is rounded further
    assert never["tokens_a_round"] < 1.05  # a copy from the context may be right


def test_simulated_drafts_leave_prefixes_with_all_of_the_drafters_state(bench, tiny, monkeypatch):
    flags = ["--drafter", tiny[1], "--survival", "1", "--streams", "1", "--tokens", "8", "--repeats", "2"]
    keep, lacking = PrefixCache.keep, []

    def noting(cache, namespace, tokens, allocations, checkpoints):
        lacking.extend(len(tokens) - drafters.length for drafters in [*allocations.values()][1:])
        keep(cache, namespace, tokens, allocations, checkpoints)

    monkeypatch.setattr(PrefixCache, "keep", noting)
    bench("--target", tiny[0], *flags)
    assert set(lacking) == {0}


def test_prompts_are_measured_by_kind_and_budget(bench, tmp_path):
    (tmp_path / "p.jsonl").write_text('{"kind": "code", "prompt": "Write a loop."}\r\n\r\nSay hello.', "utf-8-sig")
    model = str(smollm2())
    flags = ["--drafter", model, "--prompts", str(tmp_path / "p.jsonl"), "--budget", "1,3", "--tokens", "6", "--json"]
    rows = json.loads(bench("--target", model, *flags).stdout)["prompts"]
    assert [(row["kind"], row["budget"]) for row in rows] == [("code", 1), ("code", 3), ("prompts", 1), ("prompts", 3)]


def test_a_comment_is_not_a_prompt():
    text = '# for code\n  // {"prompt": "old"}\nWhat does # mean?\n{"prompt": "# Title"}'
    assert parse_prompts(text, "f") == {"prompts": ["What does # mean?", "# Title"]}


@pytest.mark.parametrize(("opener", "closer"), [("```", "```"), (" ```jsonl ", "```"), ("~~~~ json", "~~~~")])
def test_a_markdown_fence_is_not_a_prompt(opener, closer):
    text = '{"kind": "code", "prompt": "```"}\n```x``` or `x`?'
    clean = {"code": ["```"], "prompts": ["```x``` or `x`?"]}
    assert parse_prompts(f"{opener}\n{text}\n{closer}\n", "f") == parse_prompts(text, "f") == clean


@pytest.mark.parametrize(("trained", "measured"), [(131_072, 8192), (2048, 2048)])
def test_the_context_is_not_left_to_the_free_memory(tmp_path, monkeypatch, trained, measured):
    def assemble(options, report):
        raise SetupError(f"context {options.context}")

    monkeypatch.setattr("lanewise.core.startup.assembly.assemble", assemble)
    target = tiny_qwen35(tmp_path, max_position_embeddings=trained)
    assert str(CliRunner().invoke(app, ["bench", "--target", str(target)]).exception) == f"context {measured}"


def test_workloads_draw_at_temperature_1_without_filters():
    sampling = Workloads(fake_lanes(), 1).request(4, 2).sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p) == (1, 0, 1, 0)


def test_the_default_prompts_cover_the_kinds():
    assert list(default_prompts()) == ["code", "maths", "prose", "edit"]


@pytest.mark.parametrize(
    ("text", "message"),
    [("\n{oops", "line 2 of f is not valid JSON"), ('{"a": 1}', "has no text"), (" \n", "no prompts")],
)
def test_a_bad_prompt_file_is_refused_by_line(text, message):
    with pytest.raises(SetupError, match=message):
        parse_prompts(text, "f")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--streams", "1,x"], "--streams must be positive integers"),
        (["--survival", "2"], "--survival must be chances"),
        (["--prefill", "512"], "--prefill must be under the context"),
        (["--prefill", "8", "--rows", "999"], "--rows 999 is wider"),
        (["--prefill", "8", "--context", "200", "--tokens", "4"], "context of 224 tokens, not 200; raise --context"),
        (["--depth", "500"], "no room for 8 streams"),
        (["--survival", "0.9"], "needs a block drafter"),
        (["--prompts", "default"], "needs a tokenizer"),
    ],
)
def test_what_cannot_be_measured_is_refused_by_name(bench, tiny, flags, message):
    with pytest.raises(SetupError, match=message):
        bench("--target", tiny[0], *flags)


@pytest.mark.parametrize(
    "measure",
    [
        lambda lanes: Workloads(lanes, 1).decode_s(2, 4, 8),
        lambda lanes: Workloads(lanes, 1).prefill_s(8),
        lambda lanes: Tally().run(lanes, {0: request()}),
    ],
    ids=["decode", "prefill", "drafted"],
)
def test_a_model_whose_logits_are_not_finite_ends_the_measurement(monkeypatch, measure):
    monkeypatch.setattr("tests.support.fakes.following", lambda history: -1)
    with pytest.raises(GenerationError, match="not finite"):
        measure(fake_lanes())
