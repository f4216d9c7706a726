"""The usual flags of `vllm serve`. Those that it shares with others are in `table` and `llama_server`."""

import re
from dataclasses import replace

from lanewise.commands.foreign.rules import (
    CACHE_SIZE,
    CHUNKS,
    DEFAULT,
    NO_ADAPTERS,
    NO_TLS,
    OWN_SETTINGS,
    PLANNED,
    PLUMBING,
    Line,
    Meaning,
    Rule,
    Unhonoured,
    alias,
    bare,
    by_value,
    needless,
    refused,
    sets,
    template_variables,
)

_UNITS = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
_MOST_OF_A_GPU = 0.8
_STORED = needless("weights are used in the types that their files have")
_PARSED = needless("tool calls and reasoning are always read, in the model's own form")


def _tokens(value: str) -> str:
    """From 32768, 32K or 32.5k."""
    if not (found := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([kKmM]?)", value)):
        raise Unhonoured("it takes a number of tokens, as --context does")
    return str(round(float(found[1]) * _UNITS.get(found[2], 1)))


def _share_of_memory(value: str, line: Line) -> Meaning:
    """A small share means that something else needs the rest, so it is not passed over."""
    if re.fullmatch(r"[01]?\.?[0-9]+", value) and float(value) >= _MOST_OF_A_GPU:
        return Meaning(note="all free memory is used, unless --gpu-memory caps it")
    raise Unhonoured("--gpu-memory takes the cap in GiB")


def _first_gpus(value: str) -> str:
    if not re.fullmatch(r"[1-9][0-9]?", value):
        raise Unhonoured("it takes a number of GPUs")
    return ",".join(map(str, range(int(value))))


def _one_or(rule: Rule) -> Rule:
    return by_value({"1": DEFAULT}, rule)


FLAGS: dict[str, Rule] = {
    # Model and address
    "--served-model-name": replace(alias("--name", lambda names: names.partition(" ")[0]), takes="many"),
    "--dtype -q --quantization --load-format": _STORED,
    "--trust-remote-code": bare(needless("no code from a model's files is ever run")),
    "--revision": by_value({"main": DEFAULT}, refused("download it with `hf download`, and give --target its folder")),
    "--download-dir": refused("HF_HOME says where models go"),
    "--language-model-only": sets("--no-mmproj"),
    "--enable-lora": bare(NO_ADAPTERS),
    "--lora-modules": replace(NO_ADAPTERS, takes="many"),
    "--hf-overrides": OWN_SETTINGS,
    "--allowed-origins": refused("give --cors for each origin"),
    "--ssl-keyfile --ssl-certfile": NO_TLS,
    "--enforce-eager --async-scheduling --disable-custom-all-reduce --disable-log-requests --disable-log-stats": bare(
        PLUMBING
    ),
    "--tokenizer-mode --config-format --distributed-executor-backend --uvicorn-log-level --block-size": PLUMBING,
    # Devices
    "--gpu-memory-utilization": Rule(_share_of_memory),
    "-tp --tensor-parallel-size": alias("--tensor-parallel"),
    "--headless": bare(needless("only the machine with --node-rank 0 listens for clients")),
    "-pp --pipeline-parallel-size": _one_or(alias("--target-gpus", _first_gpus)),
    "-dp --data-parallel-size": _one_or(refused("--replicas runs copies, on a Ray cluster")),
    "--cpu-offload-gb": by_value({"0": DEFAULT}, refused("--target-gpus 0,cpu leaves layers on the CPU")),
    # Limits and caches
    "--max-model-len": by_value({"auto": DEFAULT, "-1": DEFAULT}, alias("--context", _tokens)),
    "--max-num-seqs": alias("--parallel"),
    "--max-num-batched-tokens": CHUNKS,
    "--enable-prefix-caching --enable-chunked-prefill": bare(DEFAULT),
    "--no-enable-prefix-caching": sets("--no-prefix-cache"),
    "--swap-space": CACHE_SIZE,
    "--kv-cache-dtype": by_value({"auto": DEFAULT}, refused("see --cache-type-k and --cache-type-v, such as q8_0")),
    # Drafts
    "--speculative-model": alias("--drafter"),
    "--speculative-config": refused("--drafter names a drafter, and one inside the target is used by itself"),
    "--num-speculative-tokens": PLANNED,
    # Replies
    "--enable-auto-tool-choice --enable-reasoning": bare(_PARSED),
    "--tool-call-parser --reasoning-parser": _PARSED,
    "--default-chat-template-kwargs": Rule(template_variables),
    "--generation-config --override-generation-config": by_value(
        {"auto": DEFAULT}, refused("--temperature, --top-p and the like set the defaults")
    ),
}
