"""Turns the files that steer a model into each layer's edits, and refuses those that do not fit it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from lanewise.core.errors import SetupError
from lanewise.core.model import Model, SublayerModel
from lanewise.core.model.steering import Edit, Steering
from lanewise.core.startup.steering_options import SteeringOptions
from lanewise.core.weights.settings import refusal
from lanewise.core.weights.vectors import read_control_vector, read_directions


def steering_for(model: Model, family: str, given: SteeringOptions) -> dict[int, Steering]:
    """The edits, on the host, of the layers that have any. It needs only the model's shapes."""
    if given.directions and not isinstance(model, SublayerModel):
        cause = "which keeps no sublayer's output apart from the residual"
        raise SetupError(f"--dir-steering-file does not apply to the {family} family, {cause}")
    if given.control_vectors and not any(model.residual_parts):
        raise SetupError(f"--control-vector does not apply to the {family} family, which declares no residual_parts")

    layers = {layer: Steering(passed_on=edit) for layer, edit in _control_vectors(model, given).items()}
    if given.directions:
        rows = read_directions(given.directions, len(model.blocks), model.embedding.columns)
        for layer, row in enumerate(rows):
            if row.any() and (given.attention or given.ffn):
                attention, ffn = (Edit(((row, scale),) if scale else ()) for scale in (given.attention, given.ffn))
                layers[layer] = replace(layers.get(layer, Steering()), attention=attention, ffn=ffn)
    return layers


def placed(steering: Mapping[int, Steering], layers: range, device: torch.device) -> dict[int, Steering]:
    """The edits of these layers, on their device."""

    def moved(edit: Edit) -> Edit:
        directions = tuple((direction.to(device, copy=True), scale) for direction, scale in edit.directions)
        return Edit(directions, None if edit.vector is None else edit.vector.to(device))

    return {
        layer: Steering(moved(own.attention), moved(own.ffn), moved(own.passed_on))
        for layer, own in steering.items()
        if layer in layers
    }


def _control_vectors(model: Model, given: SteeringOptions) -> dict[int, Edit]:
    """Projections keep the order of their files, and come before the sum of all that is added."""
    parts, edits = torch.tensor(model.residual_parts, dtype=torch.float32), dict[int, Edit]()
    for layer, vector, scale, projects in _in_range(model, given):
        edit = edits.get(layer, Edit())
        if projects:  # each residual by itself
            apart = (torch.outer(part, vector).flatten() for part in parts.diag() if part.any())
            edits[layer] = replace(edit, directions=(*edit.directions, *((own, scale) for own in apart)))
            continue
        added = torch.outer(parts, vector * scale).flatten() + (0 if edit.vector is None else edit.vector)
        if not added.isfinite().all():
            raise SetupError(f"the control vectors of layer {layer}, times their scales, are too large for float32")
        edits[layer] = replace(edit, vector=added)
    return edits


def _in_range(model: Model, given: SteeringOptions) -> Iterator[tuple[int, Tensor, float, bool]]:
    """The layer, values, scale and mode of every vector that changes anything."""
    last = len(model.blocks) - 1
    for path, scale in given.control_vectors:
        file = read_control_vector(path, model.embedding.columns)
        if not (layers := sorted(layer for layer in file.vectors if layer in given.layers)):
            own = f"{min(file.vectors)} to {max(file.vectors)}"
            raise refusal(path, f"--control-vector-layer-range leaves out all its layers, which run from {own}")
        if layers[-1] > last:
            raise refusal(path, f"it has a tensor direction.{layers[-1]}, but the model's last layer is {last}")
        if used := file.scale if scale is None else scale:
            yield from ((n, file.vectors[n], used, file.projects) for n in layers if file.vectors[n].any())
