"""Random checkpoints in the shapes of published Llama models, for timing. They are written layer by layer."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file

from support.checkpoints import checkpoint
from support.model_files import edit_json


class Shape(NamedTuple):
    name: str
    num_layers: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    vocab_size: int

    @property
    def kv_width(self) -> int:
        return self.hidden_size // self.num_heads * self.num_kv_heads

    @property
    def layer_matrices(self) -> dict[str, tuple[int, int]]:
        hidden, inner = self.hidden_size, self.intermediate_size
        return {
            "self_attn.q_proj": (hidden, hidden),
            "self_attn.k_proj": (self.kv_width, hidden),
            "self_attn.v_proj": (self.kv_width, hidden),
            "self_attn.o_proj": (hidden, hidden),
            "mlp.gate_proj": (inner, hidden),
            "mlp.up_proj": (inner, hidden),
            "mlp.down_proj": (hidden, inner),
        }

    def step_bytes(self, num_cached_tokens: int) -> int:
        """What a decode step in half precision must read: every matrix but the embeddings, and the cache."""
        layer = sum(rows * columns for rows, columns in self.layer_matrices.values())
        layer += 2 * self.kv_width * num_cached_tokens
        return 2 * (self.num_layers * layer + self.vocab_size * self.hidden_size)


LLAMA_8B = Shape("Llama 3.1 8B", 32, 4096, 14336, 32, 8, 128256)
LLAMA_1B = Shape("Llama 3.2 1B", 16, 2048, 8192, 32, 8, 128256)
SMALL = Shape("a small stand-in", 2, 128, 256, 4, 2, 2048)


def build(shape: Shape, folder: Path, device: torch.device) -> Path:
    """It has the test Llama's small tokenizer, and Llama 3's default sampling."""
    shutil.copytree(checkpoint("llama"), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    edit_json(
        folder / "config.json",
        dtype="bfloat16",
        num_hidden_layers=shape.num_layers,
        hidden_size=shape.hidden_size,
        intermediate_size=shape.intermediate_size,
        num_attention_heads=shape.num_heads,
        num_key_value_heads=shape.num_kv_heads,
        head_dim=shape.hidden_size // shape.num_heads,
        vocab_size=shape.vocab_size,
    )
    edit_json(folder / "generation_config.json", do_sample=True, temperature=0.6, top_p=0.9)
    generator, files = torch.Generator(device).manual_seed(0), {}

    def save(file: str, prefix: str, matrices: dict[str, tuple[int, int]], norms: list[str]) -> None:
        tensors = {name: torch.ones(shape.hidden_size) for name in norms}
        for name, size in matrices.items():
            scale = 1 if name.endswith("embed_tokens") else size[1] ** -0.5
            tensors[name] = torch.randn(size, generator=generator, device=device).mul_(scale)
        named = {f"{prefix}{name}.weight": each.bfloat16().cpu() for name, each in tensors.items()}
        save_file(named, folder / file, metadata={"format": "pt"})
        files.update(dict.fromkeys(named, file))

    table = shape.vocab_size, shape.hidden_size
    save("ends.safetensors", "", {"model.embed_tokens": table, "lm_head": table}, ["model.norm"])
    for layer in range(shape.num_layers):
        norms = ["input_layernorm", "post_attention_layernorm"]
        save(f"layer-{layer}.safetensors", f"model.layers.{layer}.", shape.layer_matrices, norms)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder
