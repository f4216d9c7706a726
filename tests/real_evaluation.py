"""lm-eval as a real client: its scores from the server against those of its own transformers back end.

    make evaluation [TARGET=MODEL]

It runs a multiple-choice and a generating task from files that are written here: one request at a time, 16 at a time,
and in batches. The three runs must be identical. `make` installs lm-eval, from the extra `evaluation`.
"""

import json
import random
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import lm_eval
from lm_eval.tasks import TaskManager

from tests.real_agent import serving

TOLERANCE = 1e-3  # of a summed logprob, against float32 transformers
CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Kenya": "Nairobi",
    "Peru": "Lima",
    "Norway": "Oslo",
    "Mongolia": "Ulaanbaatar",
    "Burkina Faso": "Ouagadougou",
    "Iceland": "Reykjavík",
    "Malaysia": "Kuala Lumpur",
    "Argentina": "Buenos Aires",
    "Turkey": "Ankara",
    "Australia": "Canberra",
    "Ethiopia": "Addis Ababa",
    "Canada": "Ottawa",
    "Slovenia": "Ljubljana",
    "Bhutan": "Thimphu",
}
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    },
    "generate": {
        "output_type": "generate_until",
        "doc_to_target": " {{capital}}",
        "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 8, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def write_tasks(folder):
    rng, file = random.Random(0), folder / "capitals.jsonl"
    with file.open("w") as lines:
        for country, capital in CAPITALS.items():
            choices = sorted([capital, *rng.sample([other for other in CAPITALS.values() if other != capital], 3)])
            document = {"country": country, "capital": capital, "choices": choices, "answer": choices.index(capital)}
            print(json.dumps(document), file=lines)
    source = {"data_files": {"test": str(file)}, "cache_dir": str(folder / "cache")}
    shared = {"dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
    for name, task in TASKS.items():
        task = shared | task | {"task": name, "doc_to_text": "The capital of {{country}} is"}
        (folder / f"{name}.yaml").write_text(json.dumps(task))
    return TaskManager(include_path=str(folder), include_defaults=False)


def evaluate(title, tasks, model, arguments, **more):
    """Each choice's (logprob, is greedy), each generated text, and the two metrics."""
    found = lm_eval.simple_evaluate(model, arguments, [*TASKS], task_manager=tasks, bootstrap_iters=0, **more)
    choices, texts = (
        [each for sample in found["samples"][name] for each in sample["filtered_resps"]] for name in TASKS
    )
    metrics = found["results"]["choose"]["acc,none"], found["results"]["generate"]["exact_match,none"]
    print(f"{title}: {len(choices)} choices, {len(texts)} texts; accuracy {metrics[0]}, exact match {metrics[1]}")
    return choices, texts, metrics


def main(target):
    with TemporaryDirectory() as name:
        tasks = write_tasks(Path(name))
        with serving(target, Path(name, "log"), "--port", "0") as root:
            server = {"model": target, "base_url": f"{root}/v1/completions", "max_retries": 1}
            alone, concurrent, batched = (
                evaluate(f"Lanewise, {load}", tasks, "local-completions", server | load)
                for load in ({"num_concurrent": 1}, {"num_concurrent": 16}, {"num_concurrent": 4, "batch_size": 8})
            )
        theirs = evaluate("transformers", tasks, "hf", {"pretrained": target, "dtype": "float32"}, device="cpu")
    assert alone == concurrent == batched, "the load changed a score or a text"
    gap = max(abs(ours[0] - other[0]) for ours, other in zip(alone[0], theirs[0], strict=True))
    print(f"The three runs are identical, and their logprobs are within {gap:.1e} of transformers'")
    assert gap <= TOLERANCE, "the logprobs differ"
    assert [greedy for _, greedy in alone[0]] == [greedy for _, greedy in theirs[0]], "other choices are greedy"
    assert alone[1:] == theirs[1:], "the texts or the metrics differ"
    print("PASS")


if __name__ == "__main__":
    main(*sys.argv[1:])
