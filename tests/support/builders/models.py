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
    tower = {
        "patch_size": 16,
        "out_hidden_size": 64,
        "num_position_embeddings": 64,
        "deepstack_visual_indexes": [0, 1],
    }
    pixels = _EVEN_COLOURS | {
        "image_processor_type": "Qwen2VLImageProcessorFast",
        "size": {"shortest_edge": 64**2, "longest_edge": 512**2},
    }
    rope = {
        "rope_type": "default",
        "rope_theta": 100.0,
        "mrope_section": [4, 2, 2],
        "mrope_interleaved": True,
    }
    return _qwen_vl(hf.Qwen3VLConfig, tower, pixels, head_dim=16, rope_parameters=rope)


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
}
