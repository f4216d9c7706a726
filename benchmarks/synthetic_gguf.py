"""Writes a synthetic model as a GGUF without a tokenizer, so that llama.cpp can be timed on the same file.

    python benchmarks/synthetic_gguf.py gpt-oss-20b gpt-oss-20b.gguf

The weights are made on a GPU if there is one. The keys that llama.cpp needs, and Lanewise can do without, are added.
"""

import sys
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from lanewise.core.family import open_synthetic
from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.loading import EMBEDDING


def implied_keys(model: Checkpoint) -> dict[str, Any]:
    settings = model.settings
    keys = {"vocab_size": model.tensors[EMBEDDING].rows, "attention.value_length": settings.get("attention.key_length")}
    if model.architecture == "gemma4":
        keys["attention.sliding_window_pattern"] = [n % 6 < 5 for n in range(settings.integer("block_count"))]
        keys["attention.value_length_swa"] = keys["rope.dimension_count_swa"] = settings.get("attention.key_length_swa")
        keys["embedding_length_per_layer_input"] = 0
    return {settings.prefix + key: value for key, value in keys.items()}


def start(model: Checkpoint, path: Path) -> gguf.GGUFWriter:
    """A file with all but the tensors' data."""
    writer = gguf.GGUFWriter(path, model.architecture)
    add = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string, list: writer.add_array}
    for key, value in (implied_keys(model) | dict(model.metadata)).items():
        if key != "general.architecture":
            add[type(value)](key, value)
    for name, info in model.tensors.items():
        shape, kind = (
            (*info.shape[:-1], info.format.row_bytes(info.columns)),
            gguf.GGMLQuantizationType[info.format.name],
        )
        writer.add_tensor_info(name, shape, np.dtype(np.uint8), info.nbytes, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    return writer


def main(name: str, path: str) -> None:
    model = open_synthetic(name, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    writer = start(model, Path(path))
    for tensor, info in model.tensors.items():
        writer.write_tensor_data(model.matrix(tensor, *info.shape).data.cpu().numpy())
    writer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
