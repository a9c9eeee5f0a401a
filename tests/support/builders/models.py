"""One recipe for each test checkpoint. Each keeps the quirks of the published model that it stands for."""

import json
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers as hf

from support.builders import vocabularies
from support.builders.weights import randomise
from support.engines import IS_VLLM

_CLIP_COLOURS = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_EVEN_COLOURS = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
_PINPOINTS = [[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]]
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
_QWEN3_TOWER = {"patch_size": 16, "out_hidden_size": 64, "num_position_embeddings": 64}
_QWEN3_PIXELS = _EVEN_COLOURS | {
    "image_processor_type": "Qwen2VLImageProcessorFast",
    "size": {"shortest_edge": 64**2, "longest_edge": 512**2},
}
_QWEN3_ROPE = {
    "rope_type": "default",
    "rope_theta": 100.0,
    "mrope_section": [4, 2, 2],
    "mrope_interleaved": True,
}
_QWEN3_5_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
# The window is shorter than an image.
_GEMMA_LAYERS = {
    "sliding_window": 24,
    "layer_types": ["full_attention", "sliding_attention", "full_attention"],
}
_GEMMA4_TOWER = _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 840}
_LARGE_GEMMA4 = {
    "use_bidirectional_attention": "vision",
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
_FOR_VLLM = {"head_dim": 32} if IS_VLLM else {}  # its CPU kernels have no narrower heads
_TOOL_MARKERS = ["<tool_call>", "</tool_call>"]


class Recipe(NamedTuple):
    config: Any
    tokenizer: Any
    template: str
    image_processor: dict[str, Any] | None = None
    processor: dict[str, Any] | None = None
    sampling_defaults: dict[str, Any] | None = None
    other_end_tokens: tuple[str, ...] = ()


def build(name: str, folder: Path) -> None:
    recipe = _RECIPES[name]()
    tokenizer = recipe.tokenizer
    auto_class = hf.AutoModelForImageTextToText if recipe.image_processor else hf.AutoModelForCausalLM
    with torch.random.fork_rng(devices=[]):
        model = auto_class.from_config(recipe.config, dtype=torch.float32)
    randomise(model, tokenizer, seed=zlib.crc32(name.encode()))
    end_ids = tokenizer.convert_tokens_to_ids([tokenizer.eos_token, *recipe.other_end_tokens])
    model.generation_config = hf.GenerationConfig(
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=end_ids if recipe.other_end_tokens else end_ids[0],
        pad_token_id=tokenizer.pad_token_id,
        **recipe.sampling_defaults or {},
    )
    model.save_pretrained(folder)

    template = (Path(__file__).with_name("templates") / f"{recipe.template}.jinja").read_text()
    if recipe.image_processor:
        # Published vision models keep the template with the processor, where the tokenizer does not look.
        (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
        if "image_processor" not in (recipe.processor or {}):  # newer ones have it in the processor's file
            (folder / "preprocessor_config.json").write_text(json.dumps(recipe.image_processor))
    else:
        tokenizer.chat_template = template
    if recipe.processor:
        (folder / "processor_config.json").write_text(json.dumps(recipe.processor))
    tokenizer.save_pretrained(folder)


def _decoder(tokenizer: Any, **changes: Any) -> dict[str, Any]:
    return (
        {
            "vocab_size": len(tokenizer),
            "hidden_size": 64,
            "intermediate_size": 128,
            "num_hidden_layers": 3,
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "max_position_embeddings": 4096,
            "bos_token_id": tokenizer.bos_token_id,
            "eos_token_id": tokenizer.eos_token_id,
            "pad_token_id": None,
        }
        | changes
        | _FOR_VLLM
    )


def _llama(**changes: Any) -> Recipe:
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tokenizer = vocabularies.byte_level(special, bos="<|im_start|>", eos="<|im_end|>")
    decoder = _decoder(tokenizer, max_position_embeddings=16384, **changes)
    return Recipe(hf.LlamaConfig(**decoder), tokenizer, "chatml")


def _mistral() -> Recipe:
    tokenizer = vocabularies.sentencepiece(["[INST]", "[/INST]"])
    config = hf.MistralConfig(**_decoder(tokenizer, sliding_window=24, num_key_value_heads=4))
    return Recipe(config, tokenizer, "mistral")


def _qwen2() -> Recipe:
    tokenizer = vocabularies.qwen([], _TOOL_MARKERS)
    windows = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}
    config = hf.Qwen2Config(**_decoder(tokenizer, vocab_size=len(tokenizer) + 100, **windows))
    return Recipe(config, tokenizer, "chatml", other_end_tokens=("<|endoftext|>",))


def _qwen3() -> Recipe:
    tokenizer = vocabularies.qwen([], [*_TOOL_MARKERS, "<think>", "</think>"])
    config = hf.Qwen3Config(**_decoder(tokenizer, head_dim=16, tie_word_embeddings=True))
    sampling = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}
    return Recipe(config, tokenizer, "chatml", sampling_defaults=sampling)


def _gpt_oss() -> Recipe:
    """For the general backbone: experts, sinks, YaRN, and a window in every other layer."""
    tokenizer = vocabularies.sentencepiece(["[INST]", "[/INST]"])
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32}
    decoder = _decoder(tokenizer, head_dim=16, sliding_window=24, max_position_embeddings=131072, **experts)
    return Recipe(hf.GptOssConfig(**decoder), tokenizer, "mistral")


def _qwen3_5_text() -> Recipe:
    """A hybrid, whose recurrent state lies across the end of a page."""
    tokenizer = vocabularies.qwen([], _TOOL_MARKERS)
    layers = {
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 24,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    }
    return Recipe(hf.Qwen3_5TextConfig(**_decoder(tokenizer, head_dim=16, **layers)), tokenizer, "chatml")


def _bloom() -> Recipe:
    """The native engine refuses it."""
    tokenizer = vocabularies.sentencepiece(["[INST]", "[/INST]"])
    return Recipe(
        hf.BloomConfig(vocab_size=len(tokenizer), max_position_embeddings=4096), tokenizer, "mistral"
    )


def _idefics3() -> Recipe:
    special = ["<|endoftext|>", "<|im_start|>", "<global-img>"]
    special += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    special += ["<fake_token_around_image>", "<image>", "<end_of_utterance>"]
    tokenizer = vocabularies.byte_level(special, bos="<|im_start|>", eos="<end_of_utterance>")
    config = hf.Idefics3Config(
        text_config=_decoder(tokenizer, model_type="llama"),
        vision_config=_TOWER | {"image_size": 64, "patch_size": 8},
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    image_processor = _EVEN_COLOURS | {
        "image_processor_type": "Idefics3ImageProcessor",
        "size": {"longest_edge": 192},
        "max_image_size": {"longest_edge": 64},
    }
    return Recipe(config, tokenizer, "idefics3", image_processor, {"image_seq_len": 16})


def _llava(*, tiled: bool) -> Recipe:
    tokenizer = vocabularies.sentencepiece(["<image>", "<pad>"])
    tokenizer.pad_token = "<pad>"
    decoder = _decoder(tokenizer, vocab_size=len(tokenizer) + 62, max_position_embeddings=8192)
    shared = {
        "vision_config": _TOWER | {"model_type": "clip_vision_model", "image_size": 336, "patch_size": 14},
        "image_token_index": tokenizer.convert_tokens_to_ids("<image>"),
    }
    image_processor = _CLIP_COLOURS | {
        "image_processor_type": "CLIPImageProcessor",
        "size": {"shortest_edge": 336},
        "crop_size": {"height": 336, "width": 336},
    }
    processor = {
        "patch_size": 14,
        "num_additional_image_tokens": 1,
        "vision_feature_select_strategy": "default",
    }
    if not tiled:
        config = hf.LlavaConfig(text_config=decoder | {"model_type": "llama"}, **shared)
        return Recipe(config, tokenizer, "llava", image_processor, processor)
    decoder |= {"model_type": "mistral", "sliding_window": None}
    config = hf.LlavaNextConfig(text_config=decoder, image_grid_pinpoints=_PINPOINTS, **shared)
    image_processor |= {"image_processor_type": "LlavaNextImageProcessor", "image_grid_pinpoints": _PINPOINTS}
    return Recipe(config, tokenizer, "llava", image_processor, processor)


def _mllama(**changes: Any) -> Recipe:
    names = "finetune_right_pad_id begin_of_text end_of_text start_header_id end_header_id eom_id eot_id"
    special = [f"<|{name}|>" for name in [*names.split(), "python_tag", "image"]]
    tokenizer = vocabularies.byte_level(special, bos="<|begin_of_text|>", eos="<|eot_id|>", adds_bos=True)
    image_token_id = len(tokenizer) - 1
    decoder = _decoder(
        tokenizer,
        vocab_size=image_token_id,
        max_position_embeddings=16384,
        rope_parameters=dict(_LLAMA3_ROPE),
        **changes,
    )
    tower = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "attention_heads": 2,
        "num_hidden_layers": 2,
        "num_global_layers": 1,
        "intermediate_layers_indices": [0, 1],
        "vision_output_dim": 3 * 32,
        "image_size": 56,
        "patch_size": 14,
    }
    config = hf.MllamaConfig(text_config=decoder, vision_config=tower, image_token_index=image_token_id)
    image_processor = _CLIP_COLOURS | {
        "image_processor_type": "MllamaImageProcessor",
        "size": {"height": 56, "width": 56},
        "max_image_tiles": 4,
    }
    ends = ("<|end_of_text|>", "<|eom_id|>")
    return Recipe(config, tokenizer, "mllama", image_processor, other_end_tokens=ends)


def _qwen_vl(config_class: Any, tower: dict[str, Any], pixels: dict[str, Any], **changes: Any) -> Recipe:
    special = {
        "vision_start_token_id": "<|vision_start|>",
        "vision_end_token_id": "<|vision_end|>",
        "image_token_id": "<|image_pad|>",
        "video_token_id": "<|video_pad|>",
    }
    tokenizer = vocabularies.qwen(list(special.values()), _TOOL_MARKERS)
    config = config_class(
        text_config=_decoder(tokenizer, vocab_size=len(tokenizer) + 20, **changes),
        vision_config={"hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "depth": 3} | tower,
        **{field: tokenizer.convert_tokens_to_ids(token) for field, token in special.items()},
    )
    image_processor = pixels | {"patch_size": tower["patch_size"], "temporal_patch_size": 2, "merge_size": 2}
    return Recipe(config, tokenizer, "chatml", image_processor, other_end_tokens=("<|endoftext|>",))


def _qwen2_5_vl() -> Recipe:
    tower = {"patch_size": 14, "out_hidden_size": 128, "window_size": 112, "fullatt_block_indexes": [1]}
    pixels = {"image_processor_type": "Qwen2VLImageProcessor", "min_pixels": 56**2, "max_pixels": 448**2}
    # A low base and wider heads, so that each of the three axes turns far enough to matter.
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    return _qwen_vl(hf.Qwen2_5_VLConfig, tower, pixels | _CLIP_COLOURS, hidden_size=128, rope_parameters=rope)


def _qwen3_vl() -> Recipe:
    tower = _QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]}
    return _qwen_vl(hf.Qwen3VLConfig, tower, _QWEN3_PIXELS, head_dim=16, rope_parameters=dict(_QWEN3_ROPE))


def _qwen3_5(config_name: str, **changes: Any) -> Recipe:
    decoder = {
        "head_dim": 32,
        "rope_parameters": _QWEN3_ROPE | {"partial_rotary_factor": 0.5},
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    }
    return _qwen_vl(getattr(hf, config_name), _QWEN3_TOWER, _QWEN3_PIXELS, **decoder, **changes)


def _gemma_tokenizer(special: list[str], **named: str) -> Any:
    special = ["<pad>", "<bos>", "<eos>", *special]
    return vocabularies.byte_level(special, bos="<bos>", eos="<eos>", adds_bos=True, **named)


def _gemma3() -> Recipe:
    markers = {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    }
    tokenizer = _gemma_tokenizer(["<start_of_turn>", "<end_of_turn>"], **markers)
    config = hf.Gemma3Config(
        text_config=_decoder(tokenizer, head_dim=16, query_pre_attn_scalar=20, **_GEMMA_LAYERS),
        vision_config=_TOWER | {"image_size": 96, "patch_size": 8, "vision_use_head": False},
        mm_tokens_per_image=36,
        **{f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in markers.items()},
    )
    image_processor = _EVEN_COLOURS | {
        "image_processor_type": "Gemma3ImageProcessor",
        "size": {"height": 96, "width": 96},
    }
    return Recipe(config, tokenizer, "gemma3", image_processor, {"image_seq_length": 36})


def _gemma4(name: str, tower: dict[str, Any], audio: dict[str, Any] | None, **changes: Any) -> Recipe:
    markers = {
        "boi_token": "<|image>",
        "eoi_token": "<image|>",
        "image_token": "<|image|>",
        "boa_token": "<|audio>",
        "eoa_token": "<audio|>",
        "audio_token": "<|audio|>",
        "video_token": "<|video|>",
    }
    tokenizer = _gemma_tokenizer(["<|turn>", "<turn|>"], **markers)
    decoder = _GEMMA_LAYERS | {
        "head_dim": 16,
        "global_head_dim": 32,
        "final_logit_softcapping": 30.0,
        "pad_token_id": tokenizer.pad_token_id,
        "vocab_size_per_layer_input": len(tokenizer),
    }
    config = getattr(hf, f"{name}Config")(
        text_config=_decoder(tokenizer, **decoder | changes),
        vision_config=tower | {"patch_size": 4},
        audio_config=audio,
        **{f"{each}_token_id": tokenizer.vocab[f"<|{each}|>"] for each in ("image", "audio", "video")},
    )
    pixels = {"image_processor_type": f"{name}ImageProcessor", "patch_size": 4, "max_soft_tokens": 140}
    return Recipe(config, tokenizer, "gemma4", pixels, {"image_processor": pixels})


def _small_gemma4() -> Recipe:
    """As E2B and E4B: causal images, per-layer embeddings, layers that share keys, and an audio tower."""
    audio = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16}
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    tower = _GEMMA4_TOWER | {"use_clipped_linears": True}
    return _gemma4("Gemma4", tower, audio, hidden_size_per_layer_input=8, num_kv_shared_layers=2, **layers)


def _gemma4_with_experts() -> Recipe:
    experts = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
    tower = _GEMMA4_TOWER | {"standardize": True}
    return _gemma4("Gemma4", tower, None, hidden_size_per_layer_input=0, **experts, **_LARGE_GEMMA4)


def _unified_gemma4() -> Recipe:
    tower = {"mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 280}
    return _gemma4("Gemma4Unified", tower, {"audio_embed_dim": 16}, **_LARGE_GEMMA4)


_RECIPES: dict[str, Callable[[], Recipe]] = {
    "llama": _llama,
    "llama-draft": partial(_llama, num_hidden_layers=1, intermediate_size=64),
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "gpt_oss": _gpt_oss,
    "qwen3_5_text": _qwen3_5_text,
    "bloom": _bloom,
    "idefics3": _idefics3,
    "llava": partial(_llava, tiled=False),
    "llava_next": partial(_llava, tiled=True),
    "mllama": partial(_mllama, num_hidden_layers=5, cross_attention_layers=[1, 3]),
    "mllama-draft": partial(_mllama, num_hidden_layers=3, cross_attention_layers=[1], intermediate_size=64),
    "qwen2_5_vl": _qwen2_5_vl,
    "qwen3_vl": _qwen3_vl,
    "qwen3_5": partial(_qwen3_5, "Qwen3_5Config"),
    "qwen3_5_moe": partial(_qwen3_5, "Qwen3_5MoeConfig", **_QWEN3_5_EXPERTS),
    "gemma3": _gemma3,
    "gemma4": _small_gemma4,
    "gemma4-moe": _gemma4_with_experts,
    "gemma4_unified": _unified_gemma4,
}
