"""The time to the first token of one long message, read whole and compressed.

    python benchmarks/long_prompt.py --synthetic qwen35-27b --tokenizer path/to/SmolLM2-135M-Instruct
    python benchmarks/long_prompt.py --synthetic qwen35-27b --gpu-memory 22 --no-whole

The clock starts before tokenising. Unless --prefill-drafter names one, the scorer has Qwen3-0.6B's shapes, random
weights and the tokenizer of --tokenizer. The whole prompt is read by a second engine, whose context holds it.
"""

import json
import random
import shutil
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Annotated

import torch
import typer
from over_http import SYSTEM_TOKENS, padded_tokenizer, tokenizer_folder, words_of
from safetensors.torch import save_file

from lanewise.commands import flags
from lanewise.core.client.thread_client import ThreadClient
from lanewise.core.errors import LanewiseError
from lanewise.core.memory.plan import gib
from lanewise.core.messages.protocol import Loop, Report
from lanewise.core.options import Options
from lanewise.core.startup.assembly import serving_loop
from lanewise.core.text.chat import Chat
from lanewise.core.weights.loading import HF_NAMES, hf_renamer
from lanewise.families.qwen3.shapes import QWEN3_0_6B, blueprint

WARM_UP_TOKENS = 4096


def write_scorer(folder: Path, tokenizer: Path) -> str:
    sizes, rename, generator = QWEN3_0_6B, hf_renamer("model.", HF_NAMES), torch.Generator().manual_seed(0)
    weights = {
        rename(name): (
            torch.randn(shape, generator=generator) * shape[1] ** -0.5 if shape[1:] else torch.ones(shape)
        ).bfloat16()
        for name, info in blueprint(sizes).tensors.items()
        for shape in [info.shape]
    }
    save_file(weights, folder / "model.safetensors")
    config = {
        "model_type": "qwen3",
        "vocab_size": sizes.vocab,
        "hidden_size": sizes.width,
        "num_hidden_layers": sizes.layers,
        "intermediate_size": sizes.ffn_width,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.kv_heads,
        "head_dim": sizes.head_size,
        "max_position_embeddings": sizes.max_context,
        "tie_word_embeddings": sizes.tied,
        "rope_theta": 1e6,
    }
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(tokenizer / "tokenizer.json", folder)
    return str(folder)


def first_token_s(label: str, options: Options, tokenizer: Path, tokens: int, repeats: int) -> float:
    def with_tokenizer(options: Options, report: Report) -> Loop:
        loop = serving_loop(options, report)
        loop.tokenizer = loop.tokenizer or padded_tokenizer(tokenizer, loop.summary.vocab)
        return loop

    waits, rng = [], random.Random(0)
    with ThreadClient(with_tokenizer, options, lambda line: print(line, file=sys.stderr, flush=True)) as client:
        words = words_of(list(client.tokenizer.pieces))
        for length in (min(WARM_UP_TOKENS, tokens), *[tokens] * repeats):
            chat = Chat([{"role": "user", "content": b"".join(rng.choices(words, k=length - SYSTEM_TOKENS)).decode()}])
            start = time.perf_counter()
            request = client.prepare(chat, {"max_tokens": 1})
            prepared = time.perf_counter()
            arrivals = [(time.perf_counter(), update) for update in client.updates(request)]
            waits.append(arrivals[-1][0] - start)
            read = cut.kept_tokens if (cut := arrivals[-1][1].compression) else len(request.prompt)
            print(
                f"{label}: read {read:,} of {len(request.prompt):,} tokens; tokenised at {prepared - start:.2f} s, "
                f"first round at {arrivals[0][0] - start:.2f} s, first token at {waits[-1]:.2f} s",
                flush=True,
            )
        if (device := client.summary.device) != "cpu":
            free, total = torch.cuda.mem_get_info(device)
            peak = torch.cuda.max_memory_reserved(device)
            print(f"{label}: {gib(total - free)} of the GPU in use; torch reserved at most {gib(peak)}", flush=True)
    return median(waits[1:])


@flags.takes_model(prefill_compression="off", prefill_threshold=1, **flags.NO_DISK)
def main(
    options: Options,
    tokenizer: Annotated[
        str, typer.Option(help="For random weights: a hub name, or a folder with a tokenizer and a chat template.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    tokens: Annotated[int, typer.Option(min=1100, help="Of the prompt.")] = 128 << 10,
    repeats: Annotated[int, typer.Option(min=1, help="Of the compressed prompt.")] = 3,
    whole: Annotated[bool, typer.Option(help="Also read the whole prompt, once.")] = True,
) -> None:
    """Measure how much sooner prompt compression gives the first token."""
    folder = tokenizer_folder(tokenizer)
    with tempfile.TemporaryDirectory() as scratch:
        scorer = options.prefill_drafter or write_scorer(Path(scratch), folder)
        lossy = replace(options, prefill_compression="always", prefill_drafter=scorer)
        compressed_s = first_token_s("Compressed", lossy, folder, tokens, repeats)
    print(f"Compressed: {compressed_s:.2f} s, the median after the warm-up", flush=True)
    if whole:
        plain = replace(options, context=tokens + 64, parallel=1)
        whole_s = first_token_s("Whole", plain, folder, tokens, 1)
        print(f"Whole: {whole_s:.2f} s, which is {whole_s / compressed_s:.1f} times as long")


if __name__ == "__main__":
    try:
        typer.run(main)
    except LanewiseError as error:
        sys.exit(f"error: {error}")
