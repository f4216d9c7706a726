"""The names that safetensors and Ollama give a Laguna's tensors. No file moves any rows."""

from lanewise.core.weights.checkpoint import Checkpoint
from lanewise.core.weights.loading import HF_NAMES, Dialect, hf_renamer

GATE, BIAS = "attn_gate.weight", "exp_probs_b.bias"

PUBLISHED_NAMES = HF_NAMES | {GATE: "self_attn.g_proj.weight", BIAS: "mlp.experts.e_score_correction_bias"}
_OLLAMA_GATE = "attn_g.weight"
_RENAMED = {  # as transformers holds them in memory, and may save them
    BIAS: "mlp.gate.e_score_correction_bias",
    **{f"ffn_{part}_shexp.weight": f"mlp.shared_experts.{part}_proj.weight" for part in ("gate", "up", "down")},
}


def dialect_of(checkpoint: Checkpoint) -> Dialect:
    if checkpoint.dialect == "gguf":
        is_ollamas = f"blk.0.{_OLLAMA_GATE}" in checkpoint.tensors
        return Dialect(lambda name: name.replace(GATE, _OLLAMA_GATE)) if is_ollamas else Dialect()
    renamed = {role: own for role, own in _RENAMED.items() if any(name.endswith(own) for name in checkpoint.tensors)}
    return Dialect(hf_renamer("model.", PUBLISHED_NAMES | renamed))
