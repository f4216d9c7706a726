"""Every flag and variable of theirs that is not spelt as ours. docs/migrating.md lists the same."""

from dataclasses import replace

from lanewise.commands.foreign.rules import (
    Rule,
    alias,
    bare,
    beside_target,
    by_value,
    gpu,
    keys_in_file,
    mib_of_bytes,
    mib_of_gib,
    needless,
    refused,
    sets,
    unless_given,
)

_PLUMBING = needless("it is another server's plumbing")
_DEFAULT = needless("that is the default here")
_PLANNED = needless("the planner chooses each round's drafts")
_EXACT = needless("drafts never change a reply here")
_CACHE_SIZE = needless("the prefix cache sizes itself; see --snapshot-memory and --kv-cache-budget")
_PLAIN_CACHE = needless("the cache is f16 on a GPU and f32 on a CPU")
_NO_QUANTISED_CACHE = refused("the cache is f16 on a GPU and f32 on a CPU")
_NO_SHORTENING = refused("prompts are always read whole")
_NO_SPLIT = refused("a model runs on one device")
_NO_OFFLOAD = refused("all weights and state stay on the device")
_PER_REQUEST = refused("each request sets this for itself")
_ALL_EXPERTS = refused("every expert that the model chooses is used")


def _off_or(rule: Rule) -> Rule:
    return by_value({"0": _DEFAULT, "off": _DEFAULT}, rule)


_FLAGS: dict[str, Rule] = {
    # Model and address
    "-m --model": alias("--target"),
    "--model-name": alias("--name"),
    "--alias": needless("a request may name any model"),
    "--tokenizer --chat-template-file": refused("the tokenizer and the template come from the model's files"),
    "--api-key-file": Rule(keys_in_file),
    "--cors": by_value({"": sets("--cors", "*")}, alias("--cors")),
    "--no-cors": bare(_DEFAULT),
    "--cuda": sets("--device", "cuda"),
    "--cpu": sets("--device", "cpu"),
    "--metal": bare(refused("there is no Metal back end")),
    "--backend": by_value({"cuda": sets("--device", "cuda"), "cpu": sets("--device", "cpu")}, _PLUMBING),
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
    "--cache-type-k --ctk -ctk": by_value({"f16": _PLAIN_CACHE}, _NO_QUANTISED_CACHE),
    "--cache-type-v --ctv -ctv": by_value({"f16": _PLAIN_CACHE}, _NO_QUANTISED_CACHE),
    "--kv-f16": bare(_PLAIN_CACHE),
    "--kv-q4 --kv-tq3": bare(_NO_QUANTISED_CACHE),
    "--fa-window": _off_or(refused("full-attention layers see the whole context")),
    "--kvflash --kvflash-policy": _off_or(_NO_OFFLOAD),
    "--prefix-cache-slots --prompt-cache-gib": by_value({"0": sets("--no-prefix-cache")}, _CACHE_SIZE),
    "--prefill-cache-slots --kv-cache-min-tokens --kv-cache-interval": _CACHE_SIZE,
    "--kv-cache-continued-interval-tokens": _CACHE_SIZE,
    "--kv-disk-dir --learn-dir": alias("--kv-cache-dir"),
    "--learn": unless_given("--learn-dir", sets("--kv-cache-dir", "~/.cache/lanewise/prefixes")),
    "--kv-disk-space-mb": alias("--kv-cache-budget"),
    "--learn-gib": alias("--kv-cache-budget", mib_of_gib),
    "--prefill-cache-bytes": by_value({"0": _CACHE_SIZE}, alias("--kv-cache-budget", mib_of_bytes)),
    # Shorter prompts
    "--prefill-compression --pflash --compact-at": _off_or(_NO_SHORTENING),
    "--prefill-threshold --prefill-keep-ratio --prefill-drafter --compact-keep": needless("no prompt is shortened"),
    "--prefill-curve": replace(needless("no prompt is shortened"), takes="many"),
    "--prefill-skip-park": bare(_PLUMBING),
    # Placement
    "--target-gpu --target-device --target-gpus --target-devices": alias("--device", gpu),
    "--draft-gpu --draft-device": Rule(beside_target),
    "--target-layer-split": replace(_NO_SPLIT, takes="maybe one"),
    "--spark": bare(_NO_OFFLOAD),
    "--spark-vram": _NO_OFFLOAD,
    "--adaptive-experts": replace(_ALL_EXPERTS, takes="maybe one"),
    "--ds4-expert-top-k": _off_or(_ALL_EXPERTS),
    # Replies
    "--enable-thinking": replace(_PER_REQUEST, takes="maybe one"),
    "--thinking --no-thinking --nothink --loop-guard": bare(_PER_REQUEST),
    "--reasoning-effort --thinking-budget --think-max-tokens --hard-limit-reply-budget": _PER_REQUEST,
    "--temperature --temp": alias("--temperature"),
    "--top-p": alias("--top-p"),
    "--top-k": alias("--top-k"),
    "--min-p": alias("--min-p"),
    "--prompt -p": alias("--prompt"),
    "--prompt-file": alias("--prompt-file"),
    "--system -sys": alias("--system"),
}
FLAGS = {spelling: rule for spellings, rule in _FLAGS.items() for spelling in spellings.split()}
WIDER = frozenset({"--cors", "--parallel", "--drafter-bits"})  # ours too, but they take more values there

_VARIABLES: dict[str, Rule] = {
    "DFLASH_TARGET": FLAGS["--model"],
    "DFLASH_DRAFT": FLAGS["--draft"],
    "DFLASH_MODEL_NAME": FLAGS["--model-name"],
    "DFLASH_DEFAULT_MAX_TOKENS": FLAGS["--max-tokens"],
    "DFLASH_TARGET_GPU": FLAGS["--target-gpu"],
    "DFLASH_DRAFT_GPU": FLAGS["--draft-gpu"],
    "DFLASH_SAMPLED_VERIFY": _EXACT,
    "DFLASH_EXPERT_BUDGET_MB": _NO_OFFLOAD,
    "DFLASH_FP_USE_BSA DFLASH_FP_ALPHA": FLAGS["--prefill-threshold"],
    "DFLASH27B_PREFILL_UBATCH": FLAGS["--chunk"],
    "DFLASH27B_KV_K": FLAGS["--ctk"],
    "DFLASH27B_KV_V": FLAGS["--ctv"],
    "DFLASH27B_KV_TQ3 DFLASH27B_KV_Q4": _off_or(_NO_QUANTISED_CACHE),
}
VARIABLES = {  # later releases say LUCE_ for DFLASH_
    spelling: rule
    for names, rule in _VARIABLES.items()
    for name in names.split()
    for spelling in (name, name.replace("DFLASH_", "LUCE_"))
}
