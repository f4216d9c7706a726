"""The usual flags of llama.cpp's server. Those that it shares with others are in `table`."""

import os
import re
from dataclasses import replace

from lanewise.commands.foreign.rules import (
    CACHE_SIZE,
    CHUNKS,
    DEFAULT,
    NO_ADAPTERS,
    NO_TLS,
    OWN_SETTINGS,
    PER_REQUEST,
    PLANNED,
    PLUMBING,
    Line,
    Meaning,
    Rule,
    Unhonoured,
    alias,
    bare,
    by_value,
    gpu,
    last_of,
    needless,
    refused,
    sets,
    template_variables,
)

_REPO, _FILE = "-hf -hfr --hf-repo", "-hff --hf-file"
_DEVICE, _SPLIT = "-dev --device", "-ts --tensor-split"
_ALL_LAYERS = needless("every layer goes to the GPU; --target-gpus 0,cpu with --target-layer-split leaves some out")
_EXPERTS = needless("experts that do not fit stay in host memory anyway; see --gpu-memory")
_NO_SAMPLER = refused("there is no such sampler; see --top-k, --top-p, --min-p and --repetition-penalty")


def _repo(value: str, line: Line) -> Meaning:
    file = last_of(line, _FILE)
    return Meaning((("--target", f"{value.partition(':')[0]}/{file}" if file else value),))


def _file(value: str, line: Line) -> Meaning:
    if not last_of(line, _REPO):
        raise Unhonoured("it needs a -hf")
    return Meaning()


def _devices(value: str) -> list[str]:
    """From CUDA0,CUDA1. Any other name is left for --device to judge."""
    return [
        re.sub(r"^(?:CUDA|ROCm)([0-9]+)$", r"cuda:\1", "cpu" if name == "none" else name) for name in value.split(",")
    ]


def _device(value: str, line: Line) -> Meaning:
    names = _devices(value)
    if len(names) == 1:
        return Meaning((("--device", names[0]),))
    return Meaning((("--target-gpus", ",".join(names)),))


def _split(value: str, line: Line) -> Meaning:
    """The shares are those of the devices that were named, or else of GPUs 0, 1 and so on."""
    shares = re.split("[,/]", value)
    if not all(re.fullmatch(r"[0-9]+\.?[0-9]*|\.[0-9]+", share) for share in shares) or not any(map(float, shares)):
        raise Unhonoured("it takes a share for each GPU, as in 3,1")
    if last_of(line, _DEVICE):
        return Meaning((("--target-layer-split", ",".join(shares)),))
    used = {str(index): share for index, share in enumerate(shares) if float(share)}
    return Meaning((("--target-gpus", ",".join(used)), ("--target-layer-split", ",".join(used.values()))))


def _main_gpu(value: str, line: Line) -> Meaning:
    if last_of(line, f"{_SPLIT} {_DEVICE}"):
        return Meaning(note="the devices are those that the line names")
    return Meaning((("--device", gpu(value)),))


def _template(value: str, line: Line) -> Meaning:
    """vLLM's names a file. llama.cpp's is a template's text, or the name of one that is built in."""
    if not os.path.isfile(value):
        raise Unhonoured("the model's own is used, unless --chat-template-file names a file with another")
    return Meaning((("--chat-template-file", value),))


def _neutral_or_refused(*values: str) -> Rule:
    return by_value(dict.fromkeys(values, DEFAULT), _NO_SAMPLER)


FLAGS: dict[str, Rule] = {
    # Model and address
    _REPO: Rule(_repo),
    _FILE: Rule(_file),
    "-hft --hf-token": replace(refused("set HF_TOKEN, or run `hf auth login`"), secret=True),
    "-mu --model-url": refused("--target takes a file or a hub name"),
    "-mm": alias("--mmproj"),
    "--no-mmproj-auto": sets("--no-mmproj"),
    "--lora --lora-scaled": NO_ADAPTERS,
    "--rope-scaling --rope-scale --rope-freq-base --rope-freq-scale --yarn-orig-ctx --override-kv": OWN_SETTINGS,
    "--embedding --embeddings --rerank --reranking": bare(refused("only text generation is served")),
    "--ssl-key-file --ssl-cert-file": NO_TLS,
    "--metrics": bare(DEFAULT),
    "--no-webui --no-ui": bare(needless("the page is always at /, behind any --api-key")),
    "--mlock --mmap --no-mmap --no-warmup --slots --no-slots --props --offline": bare(PLUMBING),
    "-v --verbose --log-disable --log-prefix --log-timestamps": bare(PLUMBING),
    "--log-colors": by_value({"": PLUMBING}, PLUMBING),
    "--numa --prio --poll --threads-http -to --timeout -lv --log-file": PLUMBING,
    # Devices
    "-ngl --gpu-layers --n-gpu-layers": by_value({"0": sets("--device", "cpu")}, _ALL_LAYERS),
    _DEVICE: Rule(_device),
    _SPLIT: Rule(_split),
    "-mg --main-gpu": Rule(_main_gpu),
    "-sm --split-mode": needless("one GPU is used, unless --tensor-parallel or --target-gpus splits the model"),
    "-cmoe --cpu-moe": bare(_EXPERTS),
    "-ncmoe --n-cpu-moe -ot --override-tensor": _EXPERTS,
    "-fit --fit": by_value({"": DEFAULT}, needless("the memory is always planned; see --gpu-memory")),
    "-fa --flash-attn": by_value({"": DEFAULT}, needless("attention always runs in tiles")),
    "-tb --threads-batch": needless("--threads serves prompts too"),
    # Limits and caches
    "-b --batch-size -ub --ubatch-size": CHUNKS,
    "-cb --cont-batching -kvu --kv-unified --no-context-shift --cache-prompt": bare(DEFAULT),
    "--context-shift": bare(refused("no token is dropped from a full context; see --context")),
    "--keep": needless("no token is dropped from a full context"),
    "--no-cache-prompt": sets("--no-prefix-cache"),
    "-cram --cache-ram --cache-reuse --ctx-checkpoints -dt --defrag-thold": CACHE_SIZE,
    "--swa-full": bare(CACHE_SIZE),
    "--slot-save-path": refused("--kv-cache-dir keeps prefixes on disk by itself"),
    # Drafts
    "-md --model-draft --spec-draft-model -hfd --hf-repo-draft": alias("--drafter"),
    "--draft-max --draft-min --draft-p-min --spec-draft-n-max --spec-draft-n-min --spec-draft-p-min": PLANNED,
    "--spec-type": by_value({"none": sets("--no-drafts")}, PLANNED),
    "-ngld --gpu-layers-draft --n-gpu-layers-draft": needless("--draft-gpu places the drafter"),
    # Replies
    "--jinja": bare(DEFAULT),
    "--no-jinja": bare(refused("templates are always Jinja; --chat-template-file replaces the model's")),
    "--chat-template": Rule(_template),
    "--chat-template-kwargs": Rule(template_variables),
    "-rea --reasoning": by_value(
        {"on": sets("--thinking"), "off": sets("--no-thinking"), "auto": DEFAULT}, refused("it takes on, off or auto")
    ),
    "--reasoning-budget": by_value(
        {"0": sets("--no-thinking"), "-1": DEFAULT}, refused("see --reasoning-effort; a request may set a budget")
    ),
    "--reasoning-format": by_value(
        {"auto": DEFAULT, "deepseek": DEFAULT}, refused("reasoning always comes apart from the content")
    ),
    "--grammar --grammar-file --json-schema": PER_REQUEST,
    "--samplers": refused("samplers run in one order"),
    "--repeat-last-n": by_value({"-1": DEFAULT}, refused("--repetition-penalty looks at every token")),
    "--mirostat --dry-multiplier --xtc-probability": _neutral_or_refused("0", "0.0"),
    "--typical": _neutral_or_refused("1", "1.0"),
}
