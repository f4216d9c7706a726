"""Files that steer a model, and the same steering as hooks on transformers' modules."""

import gguf
import torch

from tests.support.convert import finish
from tests.support.models import reference_model


def unit_vectors(count, width, seed):
    return torch.nn.functional.normalize(torch.randn(count, width, generator=torch.Generator().manual_seed(seed)))


def write_control_vector(path, vectors, **glp):
    """`vectors` are by layer, or by a tensor's whole name."""
    writer = gguf.GGUFWriter(path, "controlvector")
    for key, value in glp.items():
        {str: writer.add_string, int: writer.add_uint32, float: writer.add_float32}[type(value)](f"glp.{key}", value)
    for layer, vector in vectors.items():
        writer.add_tensor(layer if isinstance(layer, str) else f"direction.{layer}", vector.numpy())
    finish(writer)
    return path


def write_directions(path, rows):
    path.write_bytes(rows.numpy().tobytes())
    return path


def adding(vector):
    return lambda y: y + vector


def removing(direction, scale):
    return lambda y: y - scale * (y @ direction)[..., None] * direction


def hooked_logits(path, tokens, changes):
    """transformers' logits. Each change is a module's name under `layers`, and what becomes of its output."""
    model = reference_model(path, torch.float32, "cpu")
    for name, change in changes:

        def hook(module, inputs, output, change=change):
            return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)

        model.get_submodule(f"model.layers.{name}").register_forward_hook(hook)
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0]
