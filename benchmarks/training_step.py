"""What a step of `train-drafter` costs on a GPU, beside the target, its streams and their taps.

    python benchmarks/training_step.py --synthetic qwen35-27b

The target first writes whole replies to random prompts, as in a real run.
"""

import time

import numpy as np
import torch
import typer

from lanewise.commands import flags
from lanewise.core.drafters.training.trainer import Trainer
from lanewise.core.memory.plan import gib
from lanewise.core.options import Options
from lanewise.core.startup.training import TrainingTarget
from lanewise.training.prompts import OWN_PROMPT_TOKENS, Encoder, Prompts
from lanewise.training.writer import Writer

WARM_STEPS, STEPS = 3, 10


@flags.takes_model(**flags.NO_DISK)
def main(options: Options) -> None:
    target = TrainingTarget(options, print)
    recipe = target.load(None)
    workshop = target.workshop(recipe, OWN_PROMPT_TOKENS)
    store, summary = workshop.store, workshop.lanes.summary
    prompts = Prompts(Encoder(target.tokenizer, options), summary.vocab, summary.context, 1, "", print)
    writer, start = Writer(workshop, prompts.own(recipe.reply_tokens // 6)), time.perf_counter()
    while len(store.samples) < max(recipe.sequences, summary.parallel):
        writer.advance()
    print(f"{summary.parallel} streams write {store.written_rows / (time.perf_counter() - start):,.0f} tokens a second")

    trainer, rng = Trainer(target.model, recipe, store.tap_sizes()), np.random.default_rng(0)
    for steps in (WARM_STEPS, STEPS):
        start = time.perf_counter()
        for _ in range(steps):
            trainer.step(store.batch(recipe, rng), 0.5)
        loss = trainer.mean_loss()
    print(
        f"A step of {recipe.sequences * recipe.anchors:,} blocks, for {recipe.parameters / 1e6:,.0f} million parameters"
        f": {1e3 * (time.perf_counter() - start) / STEPS:,.0f} ms, at a loss of {loss:.2f}"
    )
    print(f"Peak: {gib(torch.cuda.max_memory_reserved())}, with room for the taps of {store.capacity:,} tokens")


if __name__ == "__main__":
    typer.run(main)
