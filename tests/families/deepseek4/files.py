"""Tiny files written again in other dialects, and DSparks for them, with a way to drive one by hand."""

from dataclasses import replace

import gguf
import torch

from lanewise.core.lanes.sampler import Sampler
from lanewise.core.lanes.window import Window
from tests.families.deepseek4.models import SIZES, quantised, random_weight, write
from tests.support.networks import LIMITS, Stage

STAGES, BLOCK, RANK, NOISE, TAPS = 2, 4, 32, 7, [0, 2]

_AS_TRAINED = {
    "output_norm.weight": "norm.weight",
    **{f"output_hc_{part}.weight": f"hc_head_{part}.weight" for part in ("fn", "base", "scale")},
    **{f"markov_w{n}.weight": f"markov_head.markov_w{n}.weight" for n in (1, 2)},
    "conf_proj.weight": "confidence_head.proj.weight",
}


def read(path):
    """A file's keys and tensors, as `write` takes them."""
    reader = gguf.GGUFReader(path)
    keys = {key: field.contents() for key, field in reader.fields.items() if not key.startswith(("GGUF", "general."))}
    return keys, {tensor.name: (tensor.data.copy(), tensor.tensor_type) for tensor in reader.tensors}


def random_dspark(target):
    """Under llama.cpp's names. Its stages have the shapes of the target's first block, and routers without a bias."""
    generator, width, vocab = torch.Generator().manual_seed(1), SIZES["hidden_size"], SIZES["vocab_size"]
    own = {tensor.name: tuple(map(int, tensor.shape[::-1])) for tensor in gguf.GGUFReader(target).tensors}
    block = {name[6:]: shape for name, shape in own.items() if name.startswith("blk.0.") and "tid2eid" not in name}
    shapes = {
        **{f"blk.{stage}.{name}": shape for stage in range(STAGES) for name, shape in block.items()},
        **{name: shape for name, shape in own.items() if name.startswith("output_")},
        "fc.weight": (width, len(TAPS) * width),
        "enc.output_norm.weight": (width,),
        **dict.fromkeys(("markov_w1.weight", "markov_w2.weight"), (vocab, RANK)),
        "conf_proj.weight": (width + RANK,),
    }
    tensors = {name: random_weight(name, shape, generator) for name, shape in shapes.items()}
    tensors |= {f"blk.{stage}.exp_probs_b.bias": torch.zeros(SIZES["n_routed_experts"]) for stage in range(STAGES)}
    return {name: quantised(values, "BF16" if values.ndim > 1 else "F32") for name, values in tensors.items()}


def write_dspark(path, form, tensors, target, taps=TAPS, block=BLOCK, noise=NOISE):
    """`tensors` have llama.cpp's names. The form `merged` also holds the target."""
    last = max(int(name.split(".")[1]) for name in tensors if name.startswith("blk."))
    if form == "llama.cpp":
        keys = {"dflash.target_layers": [tap + 1 for tap in taps], "dflash.block_size": block}
        return write(path, "dflash", keys | {"tokenizer.ggml.mask_token_id": noise}, tensors)
    if form == "lucebox":
        names = {"fc.weight": "dflash.fc.weight", "enc.output_norm.weight": "dflash.hidden_norm.weight"}
        names |= {f"markov_w{n}.weight": f"dflash.dspark.markov.w{n}" for n in (1, 2)}
        names |= {"conf_proj.weight": "dflash.dspark.confidence.weight"}
        renamed = {names.get(name, name): tensor for name, tensor in tensors.items()}
        renamed["dflash.dspark.confidence.bias"] = quantised(torch.zeros(1), "F32")
        keys = {"capture_layer_ids": taps, "block_size": block, "mask_token_id": noise}
        architecture = "deepseek4-dflash-draft"
        return write(
            path, architecture, {f"{architecture}.dflash.{key}": value for key, value in keys.items()}, renamed
        )

    stage, main = ("mtp", "mtp.0") if form == "ds4" else ("dspark", "dspark")
    names = {name: f"{stage}.{last}.{own}" for name, own in _AS_TRAINED.items()}
    names |= {"fc.weight": f"{main}.main_proj.weight", "enc.output_norm.weight": f"{main}.main_norm.weight"}
    renamed = {names.get(name, name.replace("blk", stage)): tensor for name, tensor in tensors.items()}
    keys = {"dspark.block_size": block, "dspark.noise_token_id": noise}
    if form == "ds4":
        return write(path, "deepseek4-dspark", keys | {"dspark.target_layer_ids": taps}, renamed)
    keys |= {f"dspark.target_layer_ids.{index}": tap for index, tap in enumerate(taps)}
    renamed = {name: tensor for name, tensor in renamed.items() if "exp_probs_b" not in name}
    if form == "pulsar":
        return write(path, "deepseek_v4_dspark", keys, renamed)
    own_keys, own_tensors = read(target)
    return write(path, "deepseek4", own_keys | keys, own_tensors | renamed)


def chains(network, contexts, anchors):
    """Greedy logits, tokens and confidences after each stream's features: each [streams, block size, ...]."""
    stage = Stage(network.ops, network.state)
    allocations = [stage.allocation() for _ in contexts]
    layout = stage.lay_out(
        *(Window(allocation, [0] * len(rows)) for allocation, rows in zip(allocations, contexts, strict=True))
    )
    network.remember(stage.padded(*contexts), layout, stage.pools)
    stage.commit()

    masks = [network.mask_token] * (network.block_size - 1)
    layout = stage.lay_out(
        *(Window(allocation, [own, *masks], outputs=1) for allocation, own in zip(allocations, anchors, strict=True))
    )
    tables, firsts = Sampler(LIMITS.streams, network.vocab, network.ops.device).tables, layout.window_firsts
    links = network.chain(
        layout,
        stage.pools,
        lambda logits, row: network.ops.draw(logits, tables, replace(layout, outputs=firsts)).tokens,
    )
    parts = zip(*((link.logits, link.tokens, link.confidence[:, 0].sigmoid()) for link in links), strict=True)
    return [torch.stack(part, 1)[: len(allocations)].cpu() for part in parts]
