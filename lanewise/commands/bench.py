"""`lanewise bench`: how fast a model runs here."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from lanewise.bench.agents import Script
from lanewise.commands import flags
from lanewise.commands.bench_agents import measure_agents
from lanewise.commands.prompt_file import read_prompt
from lanewise.commands.terminal import note
from lanewise.core.errors import SetupError
from lanewise.core.options import DEFAULT_BUDGET, Options

T = TypeVar("T")

_CONTEXT = 8192  # by default, so that figures do not follow the memory that happens to be free


def _option(description: str, metavar: str, **settings: Any) -> Any:
    return typer.Option(help=description, metavar=metavar, **settings)


def _agents(description: str, metavar: str, **settings: Any) -> Any:
    return _option(description, metavar, rich_help_panel="Agents", **settings)


_LENGTH = flags.counts(context=f"Tokens of prompt plus reply. By default {_CONTEXT:,}, or with --agents as for serve.")


@flags.takes_model(_LENGTH, optional=True, parallel=None, no_drafts=False, budget=DEFAULT_BUDGET, **flags.NO_DISK)
def bench(
    options: Options | None,
    streams: Annotated[str, _option("Stream counts to decode with.", "N,...")] = "1,8",
    rows: Annotated[str, _option("Round widths to time.", "N,...")] = "1,8,16,32",
    prefill: Annotated[str, _option("Prompt lengths to time.", "N,...")] = "2048",
    scoring: Annotated[bool, typer.Option("--scoring", help="Also time those prompts with their logprobs.")] = False,
    tokens: Annotated[int, _option("Tokens that each stream decodes.", "N", min=2)] = 128,
    depth: Annotated[int, _option("Tokens of context before them.", "N", min=1)] = 128,
    repeats: Annotated[int, _option("Runs of each workload.", "N", min=1)] = 3,
    prompts: Annotated[str | None, _option("Measure drafts on this file's prompts, or on 'default'.", "FILE")] = None,
    budget: Annotated[str, _option("Tree sizes to measure the prompts with.", "N,...")] = str(DEFAULT_BUDGET),
    survival: Annotated[str | None, _option("Measure drafts that are right with these chances.", "X,...")] = None,
    agents: Annotated[int | None, _agents("Measure so many scripted agents, over HTTP.", "N", min=1, max=1024)] = None,
    turns: Annotated[int, _agents("Turns of each.", "N", min=1)] = 8,
    system_words: Annotated[int, _agents("Words of their system prompt.", "N", min=1, max=10**6)] = 4000,
    url: Annotated[str | None, _agents("Instead of a target, an OpenAI server that is running.", "URL")] = None,
    api_key: Annotated[str | None, _agents("Its key.", "KEY")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
) -> None:
    """Measure plain decoding, rounds, prefill and memory; or, given a drafter or prompts, what drafts gain."""
    if scoring and (agents or prompts or survival or (options and options.drafter)):
        raise SetupError(
            "--scoring is measured beside prefill, which --agents, --prompts, --survival and --drafter omit"
        )
    if agents:
        if prompts or survival:
            raise SetupError("--agents writes its own prompts, so it cannot go with --prompts or --survival")
        _print_agents(options, url, api_key, Script(agents, turns, system_words, tokens), as_json)
        return
    if url:
        raise SetupError("--url needs --agents")
    options = options or Options()  # which refuses to be without a model
    counts = [_counts(flag, text) for flag, text in (("streams", streams), ("rows", rows), ("prefill", prefill))]
    budgets = _counts("budget", budget)
    survivals = _list("survival", survival, float, lambda x: 0 <= x <= 1, "chances from 0 to 1") if survival else None
    if survivals and prompts:
        raise SetupError("give either --survival or --prompts, not both")

    from rich.console import Console

    from lanewise.bench import report
    from lanewise.bench.prompts import default_prompts, parse_prompts
    from lanewise.bench.tables import as_tables
    from lanewise.core.startup.assembly import assemble
    from lanewise.core.startup.preflight import trained_context

    kinds = None
    if prompts and prompts != "default":
        kinds = parse_prompts(read_prompt(Path(prompts)), prompts)
    elif prompts or (options.drafter and not survivals):
        kinds = default_prompts()
    parallel, context = 1 if kinds else max(*counts[0], 8), options.context or min(_CONTEXT, trained_context(options))
    lanes = assemble(replace(options, parallel=parallel, context=context, budget=max(budgets)), note)
    note("Measuring")
    figures = report.heading(lanes, options.synthetic is not None, options.drafter_bits)
    suite = report.Suite(counts[0], counts[1], counts[2], tokens, depth, repeats, scoring)
    if kinds:
        figures |= report.prompt_figures(lanes, kinds, tokens, budgets)
    else:
        figures |= (
            report.simulated_figures(lanes, suite, survivals) if survivals else report.plain_figures(lanes, suite)
        )
    if as_json:
        print(json.dumps(figures, indent=2))
    else:
        Console(markup=False, highlight=False).print(as_tables(figures))


def _print_agents(options: Options | None, url: str | None, key: str | None, script: Script, as_json: bool) -> None:
    figures = measure_agents(options, url, key, script)
    share = "not reported" if figures["cached_share"] is None else f"{figures['cached_share']:.1%}"
    lines = (
        f"{figures['agents']} agents on {figures['model']!r}",
        f"Turns a minute: {figures['turns_per_minute']}",
        f"First token, median: {figures['median_first_token_ms']:,} ms",
        f"First token, 99th percentile: {figures['p99_first_token_ms']:,} ms",
        f"Prompt tokens that were cached: {share}",
    )
    print(json.dumps(figures, indent=2) if as_json else "\n".join(lines))


def _counts(flag: str, text: str) -> list[int]:
    return _list(flag, text, int, lambda count: count > 0, "positive integers")


def _list(flag: str, text: str, parse: Callable[[str], T], allowed: Callable[[T], bool], what: str) -> list[T]:
    try:
        if all(map(allowed, values := [parse(part) for part in text.split(",")])):
            return values
    except ValueError:
        pass
    raise SetupError(f"--{flag} must be {what} with commas between them, not {text!r}")
