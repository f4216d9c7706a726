"""Ripple in plain torch, which transformers lacks. Importing this teaches it to. Shares no code with the family."""

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention, silu
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput


class RicursiveConfig(PreTrainedConfig):
    model_type = "ricursive"


def turned(x, base):
    """Heads [..., tokens, size] from position 0."""
    tokens, size = x.shape[-2:]
    angles = torch.arange(tokens, device=x.device)[:, None] / base ** (torch.arange(0, size, 2).to(x.device) / size)
    pairs = torch.complex(*x.double().chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([pairs.real, pairs.imag], -1).to(x.dtype)


def _linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


class Attention(nn.Module):
    def __init__(self, config, slides):
        super().__init__()
        self.config, self.slides, width, size = config, slides, config.hidden_size, config.head_dim
        queries, keys = config.num_attention_heads * size, config.num_key_value_heads * size
        self.q_proj, self.k_proj, self.v_proj = _linear(width, queries), _linear(width, keys), _linear(width, keys)
        self.q_norm, self.k_norm = (nn.RMSNorm(size, config.rms_norm_eps) for _ in range(2))
        self.o_proj = _linear(queries, width)
        if config.use_gated_attention:
            self.g_proj = _linear(width, queries)
        if config.use_valres:
            self.value_res_lambda = nn.Parameter(torch.empty(1))

    def forward(self, a, e):
        config = self.config
        u = e.lerp(a, self.value_res_lambda.sigmoid()) if config.use_valres else a
        projected = self.q_proj(a), self.k_proj(a), self.v_proj(u)
        q, k, v = (x.unflatten(-1, (-1, config.head_dim)).transpose(1, 2) for x in projected)
        q, k, seen = self.q_norm(q), self.k_norm(k), a.new_ones(a.shape[1], a.shape[1], dtype=torch.bool).tril()
        if self.slides:
            q, k = turned(q, config.rope_parameters["rope_theta"]), turned(k, config.rope_parameters["rope_theta"])
            seen = seen.triu(1 - config.sliding_window)
        o = scaled_dot_product_attention(q, k, v, seen, enable_gqa=True).transpose(1, 2).flatten(2)
        return self.o_proj(o * self.g_proj(a).sigmoid() if config.use_gated_attention else o)


class Mlp(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, inner, self.limit = config.hidden_size, config.intermediate_size, config.ffn_clamp_threshold or torch.inf
        self.gate_proj, self.up_proj = _linear(width, inner), _linear(width, inner)
        self.down_proj = _linear(inner, width)

    def forward(self, f):
        gate, up = self.gate_proj(f).clamp(max=self.limit), self.up_proj(f).clamp(-self.limit, self.limit)
        return self.down_proj(silu(gate) * up)


class Layer(nn.Module):
    def __init__(self, config, kind):
        super().__init__()
        self.self_attn, self.mlp = Attention(config, kind == "sliding_attention"), Mlp(config)
        for place in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
            self.add_module(f"{place}_layernorm", nn.RMSNorm(config.hidden_size, config.rms_norm_eps))

    def forward(self, h, e):
        h = h + self.post_attention_layernorm(self.self_attn(self.input_layernorm(h), e))
        return h + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(h)))


class RicursiveForCausalLM(PreTrainedModel):
    config_class = RicursiveConfig

    def __init__(self, config):
        super().__init__(config)
        self.model = nn.Module()
        self.model.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.model.layers = nn.ModuleList(Layer(config, kind) for kind in config.layer_types)
        self.model.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = _linear(config.hidden_size, config.vocab_size)
        self.post_init()

    def forward(self, tokens, use_cache=False):
        h = e = self.model.embed_tokens(tokens) * (self.config.embed_scale or 1)
        for layer in self.model.layers:
            h = layer(h, e)
        return CausalLMOutput(logits=self.lm_head(self.model.norm(h)))


AutoConfig.register("ricursive", RicursiveConfig, exist_ok=True)
AutoModelForCausalLM.register(RicursiveConfig, RicursiveForCausalLM, exist_ok=True)
