"""Refuses, before anything is downloaded, the devices and the models that a start would refuse afterwards."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

import torch

from lanewise.core.family import family_named, scorer_family_of, target_family_of, tokenizer_of
from lanewise.core.kernels.threads import use_threads
from lanewise.core.model import Model
from lanewise.core.options import Options
from lanewise.core.startup.cache_options import Load, cache_format, loader_for
from lanewise.core.startup.drafter import load_network
from lanewise.core.startup.loading import open_model
from lanewise.core.startup.placement import check_devices
from lanewise.core.startup.steering import steering_for
from lanewise.core.startup.steering_options import SteeringOptions
from lanewise.core.weights.checkpoint import Checkpoint, Share
from lanewise.core.weights.hub import Files, hub_errors, look_up
from lanewise.core.weights.outline import NoOutlineError, outline
from lanewise.core.weights.safetensors_file import CONFIG, read_config
from lanewise.core.weights.source import hub_name_of, open_checkpoint, open_mmproj


def download(options: Options) -> None:
    """Fetch the hub models that the options name, unless they would be refused."""
    for name in preflight(options):
        open_checkpoint(name)


def preflight(options: Options) -> list[str]:
    """Check the models that are still to be downloaded, and return their names.

    It is the first step in any process that opens a model, and also sets the threads, which a tokenizer needs.
    """
    use_threads(options.threads)
    steering = SteeringOptions.of(options)
    if options.target and options.mmproj and not hub_name_of(options.mmproj):
        open_mmproj(options.mmproj)
    if options.has_ranks:
        check_devices(options)
    target, drafter = options.target, None if options.no_drafts else options.drafter
    scorer = None if options.prefill_compression == "off" else options.prefill_drafter
    names = [name for name in (target, drafter, scorer) if name]
    found = {name: look_up(hub_name) for name in names if (hub_name := hub_name_of(name))}
    if not (absent := {name: files for name, files in found.items() if isinstance(files, Files)}):
        return []
    check_devices(options)
    for name, files in absent.items():
        if CONFIG in files.small():
            with hub_errors(files.name):
                config = read_config(files.get(CONFIG), name)
            if name in (target, scorer):  # a drafter is known by its tensors
                family_named(config.text("model_type"), "hf", name)
    with suppress(NoOutlineError), ExitStack() as stack:  # the download will tell what is wrong, if anything is
        opened = {
            name: stack.enter_context(outline(absent[name])) if name in absent else open_checkpoint(name)
            for name in names
        }
        _rehearse(options, steering, *(opened.get(name or "") for name in (target, drafter, scorer)))
    return list(absent)


def trained_context(options: Options) -> int:
    """The target's own context, without loading its weights."""
    preflight(options)
    target = open_model(options.target, options.synthetic, torch.device("cpu"))
    return _shapes_of(target, target_family_of(target).load).max_context


def _shapes_of(checkpoint: Checkpoint, load: Load) -> Model:
    from lanewise.core.kernels.cpu import CpuOps

    return load(replace(checkpoint, share=Share()), CpuOps(threads=1))


def _rehearse(
    options: Options,
    steering: SteeringOptions,
    target: Checkpoint | None,
    drafter: Checkpoint | None,
    scorer: Checkpoint | None,
) -> None:
    """Run the real loaders on the shapes alone."""
    if scorer:
        _shapes_of(scorer, scorer_family_of(scorer).load)
        tokenizer_of(scorer)
    if target:
        model = _shapes_of(target, loader_for(family := target_family_of(target), target, options))
        cache_format(model, target.name, options)
        steering_for(model, family.name, steering)
        tokenizer = tokenizer_of(target, options.chat_template)
        if not options.no_drafts and not options.synthetic_drafter:
            blank = partial(replace, share=Share())
            load_network(options, drafter and blank(drafter), blank(target), model, tokenizer)
