"""Every flag and variable of theirs that is not spelt as ours. docs/commands.md lists the same."""

from dataclasses import replace

from lanewise.commands.foreign import llama_server, vllm
from lanewise.commands.foreign.rules import (
    CACHE_SIZE,
    CHUNKS,
    DEFAULT,
    PER_REQUEST,
    PLANNED,
    PLUMBING,
    Rule,
    alias,
    bare,
    by_value,
    drafter_or_length,
    glp,
    glp_alpha,
    gpu,
    gpus,
    keys_in_file,
    mib_of_bytes,
    mib_of_gib,
    model_alias,
    needless,
    refused,
    sets,
    sets_cache,
    unless_given,
)

_EXACT = needless("drafts never change a reply here")
_ALL_EXPERTS = refused("every expert that the model chooses is used")


def _off_or(rule: Rule) -> Rule:
    return by_value({"0": DEFAULT, "off": DEFAULT}, rule)


_FLAGS: dict[str, Rule] = {
    # Model and address
    "-m --model": alias("--target"),
    "--model-name": alias("--name"),
    "-a --alias": Rule(model_alias),
    "--tokenizer": refused("the tokenizer comes from the model's files"),
    "--chat-template-file": alias("--chat-template-file"),
    "--api-key-file": Rule(keys_in_file),
    "--cors": by_value({"": sets("--cors", "*")}, alias("--cors")),
    "--no-cors": bare(DEFAULT),
    "--cuda": sets("--device", "cuda"),
    "--cpu": sets("--device", "cpu"),
    "--metal": bare(refused("there is no Metal back end")),
    "--backend": by_value({"cuda": sets("--device", "cuda"), "cpu": sets("--device", "cpu")}, PLUMBING),
    "-t --threads": by_value({"-1": DEFAULT, "0": DEFAULT}, alias("--threads")),
    "--chdir": needless("paths are read from the working folder"),
    "--bin --profile --trace": PLUMBING,
    "--daemon --verbose-daemon --no-update-check --stream-tagged --peer-access": bare(PLUMBING),
    "--dashboard": bare(needless("the page is always at /")),
    "--metrics-open": bare(refused("a key guards /metrics too")),
    # Limits
    "--max-ctx --ctx --ctx-size -c": by_value({"0": DEFAULT}, alias("--context")),
    "--max-tokens --default-max-tokens --tokens --n-gen -n --predict --n-predict": by_value(
        {"-1": DEFAULT}, alias("--max-tokens")
    ),
    "--max-concurrency --batched-session --target-cache-slots": alias("--parallel"),
    "--parallel -np": by_value({"auto": DEFAULT, "-1": DEFAULT}, alias("--parallel")),
    "--paged-attention": bare(DEFAULT),
    "--chunk --prefill-chunk": CHUNKS,
    # Drafts
    "--draft": Rule(drafter_or_length),
    "--mtp-model": alias("--drafter"),
    "--mtp --dspark": by_value({"": needless("a drafter inside the target is used by itself")}, alias("--drafter")),
    "--no-dspark": sets("--no-drafts"),
    "--ddtree-budget": alias("--budget"),
    "--draft-swa": alias("--drafter-window"),
    "--drafter-bits": by_value({"0": DEFAULT}, alias("--drafter-bits")),
    "--ddtree": bare(PLANNED),
    "--verify-mode --verify-width --draft-block-size --ddtree-tau --mtp-draft --mtp-margin": PLANNED,
    "--dspark-confidence": PLANNED,
    "--quality --mtp-exact-sampling": bare(_EXACT),
    "--fast-rollback --draft-feature-mirror": bare(PLUMBING),
    "--lazy-draft": bare(needless("the drafter stays loaded")),
    "--draft-residency": needless("the drafter stays loaded"),
    # Caches
    "--ctk -ctk": alias("--cache-type-k", str.lower),
    "--ctv -ctv": alias("--cache-type-v", str.lower),
    "--kv-f16": sets_cache("f16"),
    "--kv-q4": sets_cache("q4_0"),
    "--kv-tq3": sets_cache("tq3_0"),
    "--kvflash --kvflash-policy": _off_or(refused("a stream's cache stays on the device; see --cache-type-k")),
    "--prefix-cache-slots --prompt-cache-gib": by_value({"0": sets("--no-prefix-cache")}, CACHE_SIZE),
    "--prefill-cache-slots --kv-cache-min-tokens --kv-cache-interval": CACHE_SIZE,
    "--kv-cache-continued-interval-tokens": CACHE_SIZE,
    "--kv-disk-dir --learn-dir": alias("--kv-cache-dir"),
    "--learn": unless_given("--learn-dir", sets("--kv-cache-dir", "~/.cache/lanewise/prefixes")),
    "--kv-disk-space-mb": alias("--kv-cache-budget"),
    "--learn-gib": alias("--kv-cache-budget", mib_of_gib),
    "--prefill-cache-bytes": by_value({"0": CACHE_SIZE}, alias("--kv-cache-budget", mib_of_bytes)),
    # Shorter prompts
    "--pflash": by_value({"on": sets("--prefill-compression", "auto")}, alias("--prefill-compression")),
    "--prefill-curve": replace(refused("--prefill-keep-ratio holds at every length"), takes="many"),
    "--compact-at": _off_or(refused("old turns are not summarised; see --prefill-compression")),
    "--compact-keep": needless("old turns are not summarised"),
    "--prefill-skip-park": bare(PLUMBING),
    # Steering
    "--glp": Rule(glp),
    "--glp-alpha": Rule(glp_alpha),
    # Placement
    "--target-gpu --target-device": alias("--device", gpu),
    "--target-devices": alias("--target-gpus", gpus),
    "--target-layer-split": by_value({"": DEFAULT}, alias("--target-layer-split")),
    "--draft-device": alias("--draft-gpu", gpu),
    "--spark": bare(needless("experts that do not fit stay in host memory anyway")),
    "--spark-vram": alias("--gpu-memory"),
    "--adaptive-experts": replace(_ALL_EXPERTS, takes="maybe one"),
    "--ds4-expert-top-k": _off_or(_ALL_EXPERTS),
    # Replies
    "--enable-thinking": by_value(
        dict.fromkeys(("", "true", "on", "yes", "1"), sets("--thinking"))
        | dict.fromkeys(("false", "off", "no", "0"), sets("--no-thinking")),
        refused("it takes true or false"),
    ),
    "--thinking": sets("--thinking"),
    "--no-thinking --nothink": sets("--no-thinking"),
    "--reasoning-effort": alias("--reasoning-effort"),
    "--loop-guard": bare(PER_REQUEST),
    "--thinking-budget --think-max-tokens --hard-limit-reply-budget": PER_REQUEST,
    "--temperature --temp": alias("--temperature"),
    "--top-p": alias("--top-p"),
    "--top-k": alias("--top-k"),
    "--min-p": alias("--min-p"),
    "--seed -s": by_value({"-1": DEFAULT}, alias("--seed")),
    "--repeat-penalty": alias("--repetition-penalty"),
    "--prompt -p": alias("--prompt"),
    "--prompt-file": alias("--prompt-file"),
    "--system -sys": alias("--system"),
}
TABLES = (_FLAGS, llama_server.FLAGS, vllm.FLAGS)
FLAGS = {spelling: rule for table in TABLES for spellings, rule in table.items() for spelling in spellings.split()}
# Ours too, with more values.
WIDER = frozenset({"--cors", "--device", "--drafter-bits", "--parallel", "--target-layer-split", "--threads"})

_VARIABLES: dict[str, Rule] = {
    "DFLASH_TARGET": FLAGS["--model"],
    "DFLASH_DRAFT": FLAGS["--draft"],
    "DFLASH_MODEL_NAME": FLAGS["--model-name"],
    "DFLASH_DEFAULT_MAX_TOKENS": FLAGS["--max-tokens"],
    "DFLASH_TARGET_GPU": FLAGS["--target-gpu"],
    "DFLASH_DRAFT_GPU": FLAGS["--draft-device"],
    "DFLASH_SAMPLED_VERIFY": _EXACT,
    "DFLASH_EXPERT_BUDGET_MB": refused("--gpu-memory caps the experts with all else"),
    "DFLASH_FP_USE_BSA DFLASH_FP_ALPHA": needless("the scorer sets its own sparsity"),
    "DFLASH27B_PREFILL_UBATCH": FLAGS["--chunk"],
    "DFLASH27B_KV_K": FLAGS["--ctk"],
    "DFLASH27B_KV_V": FLAGS["--ctv"],
    "DFLASH27B_KV_TQ3": _off_or(replace(FLAGS["--kv-tq3"], takes="one")),
    "DFLASH27B_KV_Q4": _off_or(replace(FLAGS["--kv-q4"], takes="one")),
}
VARIABLES = {  # later releases say LUCE_ for DFLASH_
    spelling: rule
    for names, rule in _VARIABLES.items()
    for name in names.split()
    for spelling in (name, name.replace("DFLASH_", "LUCE_"))
}
