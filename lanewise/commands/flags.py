"""Flags that several commands share. A parameter's name gives the flag its own."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import fields
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer

from lanewise.core.options import CACHE_TYPES, DEFAULT_DISK_MIB, EFFORTS, SAMPLING_OPTIONS, Options
from lanewise.core.startup.short_names import resolved

SEVERAL_MACHINES = "Several machines"
_LOSSY = "Savings that change replies"


def _model(description: str, metavar: str | None = None) -> Any:
    return typer.Option(help=description, metavar=metavar, rich_help_panel="Model")


def _drafts(description: str, metavar: str) -> Any:
    return typer.Option(help=description, metavar=metavar, rich_help_panel="Drafts")


def _cache(description: str, metavar: str) -> Any:
    return typer.Option(help=description, metavar=metavar, rich_help_panel="Prefix cache")


def _placement(description: str, metavar: str) -> Any:
    return typer.Option(help=description, metavar=metavar, rich_help_panel="Memory and devices")


def _nodes(description: str, metavar: str) -> Any:
    return typer.Option(help=description, metavar=metavar, rich_help_panel=SEVERAL_MACHINES)


def _lossy(description: str, metavar: str) -> Any:
    return typer.Option(help=description, metavar=metavar, rich_help_panel=_LOSSY)


def _steering(description: str, metavar: str) -> Any:
    return typer.Option(help=description, metavar=metavar, rich_help_panel="Steering")


def _reply(description: str, metavar: str) -> Any:
    return typer.Option(help=description, metavar=metavar, rich_help_panel="Reply")


def _switch(name: str, description: str, panel: str) -> Any:
    return typer.Option(name, help=description, rich_help_panel=panel)


_MODEL_FLAGS = {
    "target": _model("A GGUF file, a safetensors file or folder, a hub name, or a name such as qwen3.6-27b.", "MODEL"),
    "synthetic": _model("Instead of a target, random weights of a shape such as qwen35-27b.", "NAME"),
    "device": _model("auto, cpu, cuda or cuda:N.", "NAME"),
    "context": _model("Tokens of prompt plus reply. By default the model's own, or the most that fits.", "N"),
    "parallel": _model("Streams in flight. By default 8, or up to 32 on a GPU with room for them.", "N"),
    "chat_template_file": _model("A Jinja chat template, in place of the model's own.", "PATH"),
    "mmproj": _model("A GGUF's vision tower. A folder or a hub name brings its own.", "FILE"),
    "no_mmproj": _switch("--no-mmproj", "Take text only, and save the vision tower's memory.", "Model"),
    "image_max_tokens": _model("Shrink each image to at most so many tokens.", "N"),
    "threads": _placement("CPU threads. By default, OMP_NUM_THREADS or the cores that may be used.", "N"),
    "gpu_memory": _placement("The most that Lanewise takes of each GPU. By default, all that is free.", "GIB"),
    "tensor_parallel": _placement("Split every layer over so many GPUs. Replies do not change.", "N"),
    "target_gpus": _placement("Split the layers over these devices, as in 0,1 or 0,cpu; or name the ranks'.", "LIST"),
    "target_layer_split": _placement("Each device's share of the layers, as in 1,3. By default, even.", "LIST"),
    "draft_gpu": _placement("The drafter's device. By default, that of the last layer.", "N"),
    "drafter": _drafts("A drafter for the target, or a smaller model with its vocabulary.", "MODEL"),
    "synthetic_drafter": _drafts("Instead of a drafter, random weights such as qwen35-27b-dflash.", "NAME"),
    "no_drafts": _switch("--no-drafts", "Decode one token a round. Replies do not change.", "Drafts"),
    "budget": _drafts("The most nodes in a drafter's tree.", "N"),
    "drafter_bits": _drafts("Keep the drafter in 8 or 4 bits.", "N"),
    "drafter_window": _drafts("The window of the drafter's sliding layers; 0 for none.", "N"),
    "drafter_context": _drafts("The most tokens that any of the drafter's layers sees.", "N"),
    "drafter_rope_base": _drafts("The drafter's rotary base, over its file's.", "X"),
    "drafter_mask_token": _drafts("The drafter's mask token, over its file's.", "ID"),
    "no_prefix_cache": _switch(
        "--no-prefix-cache", "Compute every prompt whole. Replies do not change.", "Prefix cache"
    ),
    "snapshot_memory": _cache("Host memory for snapshots of recurrent and sliding layers.", "GIB"),
    "offload_memory": _cache("Host memory for the cached keys and values that a GPU has no room for.", "GIB"),
    "kv_cache_dir": _cache("Keep prefixes in this folder too, across restarts.", "DIR"),
    "kv_cache_budget": _cache("The most that the folder may hold.", "MIB"),
    "cache_type_k": _lossy(f"Keep keys as {', '.join(CACHE_TYPES)}.", "TYPE"),
    "cache_type_v": _lossy("The same for values.", "TYPE"),
    "cache_rounding": _switch("--cache-rounding", "Round and pack the cache as the model's training did.", _LOSSY),
    "fa_window": _lossy("Full-attention layers see only so many tokens; 0 for all.", "N"),
    "prefill_compression": _lossy("Read only the best parts of a long prompt: off, auto or always.", "WHEN"),
    "prefill_threshold": _lossy("The prompt length from which auto compresses.", "N"),
    "prefill_keep_ratio": _lossy("The share of a prompt that is kept.", "X"),
    "prefill_drafter": _lossy("The small model that scores a prompt.", "MODEL"),
    "control_vector": _steering("Control vectors in llama.cpp's format. May be repeated.", "FILE,..."),
    "control_vector_scaled": _steering("The same, each with a scale.", "FILE:X,..."),
    "control_vector_layer_range": _steering("The first and last layer that they apply to.", "N N"),
    "dir_steering_file": _steering("Directions in ds4's format, to take out of each layer's sublayers.", "FILE"),
    "dir_steering_ffn": _steering("Their scale after feed-forward networks. 1 if neither scale is given.", "X"),
    "dir_steering_attn": _steering("Their scale after attention.", "X"),
}
# Flags with several values, which their options hold with commas between them.
_SEVERAL = {
    "control_vector": list[str] | None,
    "control_vector_scaled": list[str] | None,
    "control_vector_layer_range": tuple[int, int] | None,
}
NODES = {
    "nnodes": _nodes("The machines that the ranks of --tensor-parallel lie on. Run the command on each.", "N"),
    "node_rank": _nodes("This machine's number. The first, 0, serves.", "N"),
    "master_addr": _nodes("The first machine's address, on a network that you trust.", "ADDRESS"),
    "master_port": _nodes("The port that the others reach it on.", "N"),
}
# For commands whose prompts nobody wants kept.
NO_DISK: dict[str, Any] = {"kv_cache_dir": None, "kv_cache_budget": DEFAULT_DISK_MIB}
# For commands that read no image, and so need no tower.
TEXT_ONLY: dict[str, Any] = {"mmproj": None, "no_mmproj": True, "image_max_tokens": None}

_CONTROL_FLAGS = {
    "max_tokens": (int | None, None, _reply("The longest reply. By default, whatever the context has room for.", "N")),
    "stop": (list[str] | None, None, _reply("End the reply before this text. May be repeated.", "TEXT")),
    "ignore_eos": (bool, False, _switch("--ignore-eos", "Go on past the end of the model's turn.", "Reply")),
    "seed": (int | None, None, _reply("The same seed gives the same reply. By default a random one.", "N")),
    "temperature": (float, 0.0, _reply("0 is greedy.", "X")),
    "top_k": (int | None, None, _reply("Draw from the likeliest N tokens; 0 keeps all.", "N")),
    "top_p": (float | None, None, _reply("Draw from the likeliest tokens that add up to this probability.", "X")),
    "min_p": (float | None, None, _reply("Drop tokens less than X times as likely as the best.", "X")),
    "repetition_penalty": (float | None, None, _reply("Above 1, tokens seen before become less likely.", "X")),
    "presence_penalty": (float, 0.0, _reply("Taken from the logit of each token already in the reply.", "X")),
    "frequency_penalty": (float, 0.0, _reply("The same, once for each time that it appears.", "X")),
}
# Defaults, for requests that do not say.
THINKING = {
    "thinking": _switch("--thinking/--no-thinking", "Whether the model reasons before it answers.", "Reply"),
    "reasoning_effort": _reply(f"How long it reasons: {', '.join(EFFORTS)}.", "LEVEL"),
}
SAMPLING = {name: _CONTROL_FLAGS[name][2] for name in SAMPLING_OPTIONS}
System = Annotated[str | None, _reply("A system message.", "TEXT")]

_Command = Callable[..., None]


def left_at_defaults(*starts: str) -> dict[str, Any]:
    """Fixes the options whose names start so, for a command that has no use for them."""
    return {field.name: field.default for field in fields(Options) if field.name.startswith(starts)}


def counts(**descriptions: str) -> dict[str, Any]:
    """Counts that mean something else in one command."""
    return {name: _model(description, "N") for name, description in descriptions.items()}


def takes_model(*more: Mapping[str, Any], optional: bool = False, **fixed: Any) -> Callable[[_Command], _Command]:
    """Gives a command the model's flags and `more`, but for those fixed here, and passes them on as `options`.

    If a model is `optional`, they are None where no such flag is given.
    """
    known: dict[str, tuple[Any, Any]] = {field.name: (field.type, field.default) for field in fields(Options)}
    known["chat_template_file"] = str | None, None
    known |= {name: (kind, None) for name, kind in _SEVERAL.items()}
    flags = {name: (*known[name], option) for table in (_MODEL_FLAGS, *more) for name, option in table.items()}

    def options_of(values: Mapping[str, Any]) -> Options | None:
        if optional and all(value == known[name][1] for name, value in values.items()):
            return None
        joined = {name: ",".join(map(str, values[name])) for name in _SEVERAL if values.get(name)}
        return resolved(Options.of_flags(**{**values, **joined, **fixed}))

    return _gathering("options", flags, fixed, options_of)


def takes_controls(*left_out: str) -> Callable[[_Command], _Command]:
    """The same for the flags that shape a reply, as `controls`."""
    return _gathering("controls", _CONTROL_FLAGS, left_out, dict)


def _gathering(
    name: str, table: Mapping[str, tuple[Any, Any, Any]], left_out: Collection[str], make: Callable[[Any], object]
) -> Callable[[_Command], _Command]:
    """Replaces a command's parameter by flags, each given as its type, default and option."""
    flags = [
        Parameter(flag, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option])
        for flag, (kind, default, option) in table.items()
        if flag not in left_out
    ]

    def decorate(command: _Command) -> _Command:
        def gathered(**values: Any) -> None:
            value = make({flag.name: values.pop(flag.name) for flag in flags})
            command(**values, **{name: value})

        own = [parameter for parameter in signature(command).parameters.values() if parameter.name != name]
        gathered.__name__, gathered.__doc__ = command.__name__, command.__doc__
        gathered.__signature__ = Signature([*own, *flags])  # type: ignore[attr-defined]
        gathered.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *flags)}
        return gathered

    return decorate
