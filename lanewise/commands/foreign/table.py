"""Every flag and variable of theirs that is not spelt as ours. docs/commands.md lists the same."""

from dataclasses import replace

from lanewise.commands.foreign.rules import (
    Rule,
    alias,
    bare,
    by_value,
    glp,
    glp_alpha,
    gpu,
    gpus,
    keys_in_file,
    mib_of_bytes,
    mib_of_gib,
    needless,
    refused,
    sets,
    sets_cache,
    unless_given,
)

_PLUMBING = needless("it is another server's plumbing")
_DEFAULT = needless("that is the default here")
_PLANNED = needless("the scheduler chooses each round's drafts")
_EXACT = needless("drafts never change a reply here")
_CACHE_SIZE = needless("the prefix cache sizes itself; see --snapshot-memory and --kv-cache-budget")
_PER_REQUEST = refused("each request sets this for itself")
_ALL_EXPERTS = refused("every expert that the model chooses is used")


def _off_or(rule: Rule) -> Rule:
    return by_value({"0": _DEFAULT, "off": _DEFAULT}, rule)


_FLAGS: dict[str, Rule] = {
    # Model and address
    "-m --model": alias("--target"),
    "--model-name": alias("--name"),
    "--alias": needless("a request may name any model"),
    "--tokenizer": refused("the tokenizer comes from the model's files"),
    "--chat-template-file": alias("--chat-template-file"),
    "--api-key-file": Rule(keys_in_file),
    "--cors": by_value({"": sets("--cors", "*")}, alias("--cors")),
    "--no-cors": bare(_DEFAULT),
    "--cuda": sets("--device", "cuda"),
    "--cpu": sets("--device", "cpu"),
    "--metal": bare(refused("there is no Metal back end")),
    "--backend": by_value({"cuda": sets("--device", "cuda"), "cpu": sets("--device", "cpu")}, _PLUMBING),
    "-t": by_value({"-1": _DEFAULT, "0": _DEFAULT}, alias("--threads")),
    "--chdir": needless("paths are read from the working folder"),
    "--bin --profile --trace": _PLUMBING,
    "--daemon --verbose-daemon --no-update-check --stream-tagged --peer-access": bare(_PLUMBING),
    "--dashboard": bare(needless("the page is always at /")),
    "--metrics-open": bare(refused("a key guards /metrics too")),
    # Limits
    "--max-ctx --ctx -c": alias("--context"),
    "--max-tokens --default-max-tokens --tokens --n-gen -n": alias("--max-tokens"),
    "--max-concurrency --batched-session --target-cache-slots": alias("--parallel"),
    "--parallel": by_value({"auto": _DEFAULT}, alias("--parallel")),
    "--paged-attention": bare(_DEFAULT),
    "--chunk --prefill-chunk": needless("chunks are sized to the memory, and never change a reply"),
    # Drafts
    "--draft --mtp-model": alias("--drafter"),
    "--mtp --dspark": by_value({"": needless("a drafter inside the target is used by itself")}, alias("--drafter")),
    "--no-dspark": sets("--no-drafts"),
    "--ddtree-budget": alias("--budget"),
    "--draft-swa": alias("--drafter-window"),
    "--drafter-bits": by_value({"0": _DEFAULT}, alias("--drafter-bits")),
    "--ddtree": bare(_PLANNED),
    "--verify-mode --verify-width --draft-block-size --ddtree-tau --mtp-draft --mtp-margin": _PLANNED,
    "--dspark-confidence": _PLANNED,
    "--quality --mtp-exact-sampling": bare(_EXACT),
    "--fast-rollback --draft-feature-mirror": bare(_PLUMBING),
    "--lazy-draft": bare(needless("the drafter stays loaded")),
    "--draft-residency": needless("the drafter stays loaded"),
    # Caches
    "--ctk -ctk": alias("--cache-type-k", str.lower),
    "--ctv -ctv": alias("--cache-type-v", str.lower),
    "--kv-f16": sets_cache("f16"),
    "--kv-q4": sets_cache("q4_0"),
    "--kv-tq3": sets_cache("tq3_0"),
    "--kvflash --kvflash-policy": _off_or(refused("a stream's cache stays on the device; see --cache-type-k")),
    "--prefix-cache-slots --prompt-cache-gib": by_value({"0": sets("--no-prefix-cache")}, _CACHE_SIZE),
    "--prefill-cache-slots --kv-cache-min-tokens --kv-cache-interval": _CACHE_SIZE,
    "--kv-cache-continued-interval-tokens": _CACHE_SIZE,
    "--kv-disk-dir --learn-dir": alias("--kv-cache-dir"),
    "--learn": unless_given("--learn-dir", sets("--kv-cache-dir", "~/.cache/lanewise/prefixes")),
    "--kv-disk-space-mb": alias("--kv-cache-budget"),
    "--learn-gib": alias("--kv-cache-budget", mib_of_gib),
    "--prefill-cache-bytes": by_value({"0": _CACHE_SIZE}, alias("--kv-cache-budget", mib_of_bytes)),
    # Shorter prompts
    "--pflash": by_value({"on": sets("--prefill-compression", "auto")}, alias("--prefill-compression")),
    "--prefill-curve": replace(refused("--prefill-keep-ratio holds at every length"), takes="many"),
    "--compact-at": _off_or(refused("old turns are not summarised; see --prefill-compression")),
    "--compact-keep": needless("old turns are not summarised"),
    "--prefill-skip-park": bare(_PLUMBING),
    # Steering
    "--glp": Rule(glp),
    "--glp-alpha": Rule(glp_alpha),
    # Placement
    "--target-gpu --target-device": alias("--device", gpu),
    "--target-devices": alias("--target-gpus", gpus),
    "--target-layer-split": by_value({"": _DEFAULT}, alias("--target-layer-split")),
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
    "--loop-guard": bare(_PER_REQUEST),
    "--thinking-budget --think-max-tokens --hard-limit-reply-budget": _PER_REQUEST,
    "--temperature --temp": alias("--temperature"),
    "--top-p": alias("--top-p"),
    "--top-k": alias("--top-k"),
    "--min-p": alias("--min-p"),
    "--repeat-penalty": alias("--repetition-penalty"),
    "--prompt -p": alias("--prompt"),
    "--prompt-file": alias("--prompt-file"),
    "--system -sys": alias("--system"),
}
FLAGS = {spelling: rule for spellings, rule in _FLAGS.items() for spelling in spellings.split()}
WIDER = frozenset({"--cors", "--parallel", "--drafter-bits", "--target-layer-split"})  # ours too, with more values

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
