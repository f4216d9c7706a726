"""Writes pulsar's private types, index by index. Shares no code with the readers that it tests.

A writer gives a tensor's bytes, type and shape.
"""

import struct

import numpy as np
import torch

from tests.support.quantisers import fp4, fp8


def small_floats(values, kind):
    """Of the type 38, 39, 40 or 41, for a matrix or a stack. Also the float32 that it stands for."""
    pieces, exact = [], []
    for matrix in values.view(-1, *values.shape[-2:]):
        tensors, own = fp4("a", matrix) if kind in (39, 40) else fp8("a", matrix, (1, 32), dtype=torch.float8_e8m0fnu)
        codes, scales = (part.view(torch.uint8).numpy() for part in tensors.values())
        if kind in (38, 39):
            pieces.append(np.concatenate([scales[..., None], codes.reshape(*scales.shape, -1)], 2).ravel())
        else:
            pieces += [codes.ravel(), _plane(scales)]
        exact.append(own)
    return (np.concatenate(pieces), kind, values.shape), torch.stack(exact).view(values.shape)


def iq2_xxs(blocks, shape, kind):
    """Of the type 42 or 43, from ggml's bytes."""
    scales, codes = (part.ravel() for part in np.hsplit(blocks.reshape(-1, 66), [2]))
    pieces = (codes, scales) if kind == 42 else (scales, np.zeros(-len(scales) % 64, np.uint8), codes)
    return np.concatenate(pieces), kind, shape


def stand_ins(tensors):
    """The gguf package does not know these types, so each is written as bytes, and then `described`."""
    return {name: data.view(np.int8).reshape(*[1] * (len(shape) - 1), -1) for name, (data, _, shape) in tensors.items()}


def described(path, tensors):
    file = bytearray(path.read_bytes())
    for name, (_, kind, shape) in tensors.items():
        key = struct.pack("<Q", len(name)) + name.encode()
        struct.pack_into(f"<I{len(shape)}QI", file, file.index(key) + len(key), len(shape), *shape[::-1], kind)
    path.write_bytes(file)
    return path


def _plane(scales):
    rows, groups = (-(-size // step) * step for size, step in zip(scales.shape, (128, 4), strict=True))
    plane, (r, g) = np.zeros(rows * groups, np.uint8), np.indices(scales.shape)
    plane[512 * (r // 128 * groups // 4 + g // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + g % 4] = scales
    return plane
