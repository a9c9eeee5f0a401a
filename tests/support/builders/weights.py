"""Random weights under which a mistake shows.

With transformers' own initialisation, norms are one, biases and gates are zero and attention is almost
uniform, so a server could get any of them wrong, or positions, and still produce the same text.
"""

from typing import Any

import torch
from torch import Tensor, nn

_LOGIT_SPREAD = 3.0
_SHARPNESS = 1.8  # of queries and keys: attention settles on a few tokens, even among thousands
_LEARNT_BUFFERS = {"layer_scalar": 0.9, "std_bias": 0, "std_scale": 1, "input_max": 2, "output_min": -2}


@torch.no_grad()
def randomise(model: Any, tokenizer: Any, seed: int) -> None:
    generator = torch.Generator().manual_seed(seed)
    # Some norms store their scale's difference from one, and so begin at zero.
    norms = [module for module in model.modules() if "Norm" in type(module).__name__]
    differences = [norm.weight for norm in norms if hasattr(norm, "weight") and not norm.weight.any()]
    for module_name, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            noise = torch.randn(parameter.shape, generator=generator)
            parameter.copy_(_scaled(noise, module_name, module, name))
        for name, buffer in module.named_buffers(recurse=False):
            if name in _LEARNT_BUFFERS:
                buffer.copy_(_LEARNT_BUFFERS[name] + 0.1 * torch.randn(buffer.shape, generator=generator))
    for module in model.modules():
        if getattr(module, "scaling", None) == 1:  # Gemma 4 leaves it to the norm to scale the scores
            module.q_norm.weight /= len(module.q_norm.weight) ** 0.5
    head = model.get_output_embeddings().weight
    embed_scale = getattr(model.get_input_embeddings(), "scalar_embed_scale", 1)
    if head is model.get_input_embeddings().weight:
        # With tied weights a token votes for itself, unless the final norm flips half of it.
        norm = getattr(model.get_decoder(), "norm", None) or model.get_decoder().ln_f
        norm.weight[::2] *= -1
        norm.weight *= _LOGIT_SPREAD / head.shape[1] ** 0.5 * embed_scale
    for difference in differences:
        difference -= 1
    # A row near zero is never the greedy choice and is seldom drawn, so replies run to their length limit.
    for token, token_id in tokenizer.get_vocab().items():
        if token_id < len(head) and (token_id in tokenizer.added_tokens_decoder or token.startswith("<0x")):
            head[token_id] *= 0.1


def _scaled(noise: Tensor, module_name: str, module: nn.Module, name: str) -> Tensor:
    if "experts" in module_name:
        return noise / noise.shape[1] ** 0.5
    if hasattr(module, "scalar_embed_scale"):
        return noise / module.scalar_embed_scale
    if "gate" in name:
        return 0.8 + 0.15 * noise
    if name == "A_log":  # a recurrent state then lasts for tens of tokens
        return noise - 3
    if name == "bias":
        return 0.1 * noise
    if module_name.endswith(("q_norm", "k_norm")):
        return _SHARPNESS + 0.2 * noise
    if "Norm" in type(module).__name__:
        return 1 + 0.2 * noise
    if not isinstance(module, nn.Linear | nn.Conv2d | nn.Conv3d):
        return noise if module_name.endswith(("embed_tokens", "position_embedding")) else 0.5 * noise
    if module_name.endswith("patch_embedding"):
        # Otherwise a picture's flat areas give thousands of equal rows, which drown the text.
        noise *= 0.5
    gains = {"lm_head": _LOGIT_SPREAD, "q_proj": _SHARPNESS, "k_proj": _SHARPNESS}
    gain = 1.0 if "vision" in module_name else gains.get(module_name.rpartition(".")[2], 1.0)
    return noise * gain / noise[0].numel() ** 0.5
