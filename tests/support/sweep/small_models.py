"""A small random checkpoint of any architecture, made by shrinking its default configuration."""

import inspect
import re
import zlib

import torch
import transformers as hf

VOCAB_SIZE = 256
WINDOW = 12
_NUM_LAYERS = 6  # more than the start-up check runs
_MAX_WEIGHTS = 30e6
_DEPTHS = r"(num|n)_(hidden_|decoder_|encoder_)?layers?|(de|en)coder_layers|depth|num_blocks"
# The first pattern that matches the name of a size gives its new value.
_SIZES = {
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCAB_SIZE,
    r"hidden_size|d_model|n_embd|(\w+_)?emb(ed|edding)?(_proj)?_(dim|size)|out_hidden_size|lru_width": 64,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len": 512,
    r"original_max_position_embeddings": 256,
    r"sliding_window(_size)?|attention_chunk_size": WINDOW,
    r"qk_rope_head_dim|rotary_dim|mamba_d_state|(ssm_)?state_size": 8,
    r"qk_head_dim": 24,
    r"(\w+_)?head_dim|kv_channels|d_kv|mamba_d_head|\w+_rank|hidden_size_per_layer_input": 16,
    r"mamba_(n|num)_heads": 8,
    r"\w*(key_value|kv|key)_heads|n_group|n_groups|num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts": 2,
    r"\w*(_heads|n_head)": 4,
    r"(moe_)?(n|num)_(local_|routed_)?experts|zero_expert_num": 8,
    r"topk_group|first_k_dense_replace|num_dense_layers|max_window_layers": 1,
    r"\w*(intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size)|d_ff|dff|d_inner": 48,
}
_MIXED = ["sliding_attention", "full_attention"] * 3
_GEMMA4 = {"num_kv_shared_layers": 2, "layer_types": _MIXED, "num_hidden_layers": 6}
# What published checkpoints have and the defaults lack, and sizes that must agree with each other.
_CHANGES = {
    "gemma3n_text": _GEMMA4
    | {"activation_sparsity_pattern": [0.95] * 2 + [0.0] * 4, "intermediate_size": 48},
    "gemma4_text": _GEMMA4
    | {"global_head_dim": 32, "enable_moe_block": True, "num_experts": 8, "top_k_experts": 2}
    | {"moe_intermediate_size": 48, "final_logit_softcapping": 5.0},
    "gemma2": {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0, "query_pre_attn_scalar": 12},
    "granite": {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.5},
    "granitemoe": {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.5},
    "bamba": {"attn_layer_indices": [1, 4], "mamba_chunk_size": 16},
    "falcon_h1": {"mamba_d_ssm": 128, "mamba_chunk_size": 16},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 3, "mamba_chunk_size": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 3, "num_hidden_layers": 6, "block_multiple_of": 8},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 3},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 2.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 48, "moe_top_k": 2},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "ergo": {"intermediate_size": 32, "moe_intermediate_size": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 3]], "window_size": WINDOW},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "nemotron_h": {"moe_intermediate_size": 32},
    "ministral": {"head_dim": 16},
    "mixtral": {"sliding_window": WINDOW},
    "phi3": {"sliding_window": WINDOW},
    "starcoder2": {"sliding_window": WINDOW},
}


def build_small(model_type, folder):
    """Raises whatever transformers does if the shrunken sizes do not suit the architecture."""
    config = _shrunk(hf.CONFIG_MAPPING[model_type]())
    with torch.device("meta"):
        num_weights = hf.AutoModelForCausalLM.from_config(config).num_parameters()
    if num_weights > _MAX_WEIGHTS:
        raise ValueError(f"it still has {num_weights} weights")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(zlib.crc32(model_type.encode()))
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        _randomise(model)
    model.generation_config = hf.GenerationConfig()
    model.save_pretrained(folder)
    config.save_pretrained(folder)  # for a vision model, the whole one that is published


def _shrunk(default):
    values = {name: value for name, value in vars(default).items() if not name.startswith("_")}
    depth = getattr(default, "num_hidden_layers", None)
    by_layer = {name: each for name, each in values.items() if isinstance(each, list) and len(each) == depth}
    layers = _one_layer_of_each_kind(list(zip(*by_layer.values(), strict=True)))
    changes = {name: [_small(name, each[layer]) for layer in layers] for name, each in by_layer.items()}
    for name, value in values.items():
        if isinstance(value, hf.PreTrainedConfig):
            changes[name] = _shrunk(value)
        elif re.fullmatch(_DEPTHS, name) and value:
            changes[name] = len(layers)
        elif name not in by_layer and (small := _small(name, value)) != value:
            changes[name] = small
    if "kv_lora_rank" in values:  # latent attention has a key for each head, and rotates only a part of it
        changes |= {"num_key_value_heads": 4, "head_dim": 8}
    known = inspect.signature(type(default)).parameters
    changes = {name: value for name, value in changes.items() if name in known}
    return type(default)(**changes | _CHANGES.get(default.model_type, {}))


def _one_layer_of_each_kind(kinds):
    layers = {kinds.index(kind) for kind in kinds}
    spare = [layer for layer in range(len(kinds) or _NUM_LAYERS) if layer not in layers]
    return sorted([*layers, *spare[: max(0, _NUM_LAYERS - len(layers))]])


def _small(name, value):
    if type(value) is not int or value <= 0:
        return value
    if name.endswith(("_token_id", "_token_index")):
        return value if value < 3 else VOCAB_SIZE - 1 - value % 16
    return next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), value)


def _randomise(model):
    """transformers starts with even attention, unit norms and zero biases, which would hide mistakes."""
    for name, weight in model.named_parameters():
        noise = torch.randn_like(weight)
        if name.endswith("A_log"):  # a recurrent state then lasts for tens of tokens
            weight.copy_(noise - 3)
        elif weight.ndim < 2:
            weight += 0.2 * noise
        else:
            weight.copy_(
                noise * (1.5 if re.search("q_|k_|query|key|qkv", name) else 1) / weight.shape[-1] ** 0.5
            )
    for name, buffer in model.named_buffers():
        if name.endswith(("_bias", "_scalar")) and buffer.is_floating_point():
            buffer += 0.1 * torch.randn_like(buffer)
