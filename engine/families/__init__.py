"""The supported model families. A new one is a file with a `@register` class, and its import here."""

from pathlib import Path
from typing import Any

import PIL.Image
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from ...contract.embedding import EmbeddingConfig
from ...contract.errors import StartupError
from .base import FAMILIES, Family, VisionFamily
from .embedding import embedding_family_for
from .gemma3 import Gemma3 as Gemma3
from .gemma4 import Gemma4 as Gemma4
from .idefics3 import Idefics3 as Idefics3
from .llava import Llava as Llava
from .llava_next import LlavaNext as LlavaNext
from .mllama import Mllama as Mllama
from .qwen_vl import Qwen25VL as Qwen25VL

_TEXT_TYPES = [model_type for model_type, family in FAMILIES.items() if family is Family]
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_LENGTH_DEPENDENT_ROPES = ("dynamic", "longrope")


def name_of(config: Any) -> str:
    return f"{(config.architectures or [type(config).__name__])[0]} (model type {config.model_type})"


def family_for(folder: Path, config: Any, processor_kwargs: dict[str, Any]) -> Family:
    """A model without a family of its own is served as a text model."""
    if config.model_type not in FAMILIES and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise StartupError(
            f"{name_of(config)} is not one of transformers' causal language models; "
            "use --engine vllm, or choose a model from docs/models.md."
        )
    family = _family_class(folder, config)(folder, config, processor_kwargs)
    if processor_kwargs and isinstance(family, VisionFamily):
        _try_settings(family, processor_kwargs)
    return family


def family_for_embedding(folder: Path, config: Any, embedding: EmbeddingConfig) -> Family:
    family = embedding_family_for(folder, config, embedding, _TEXT_TYPES)
    if embedding.is_causal and (variation := _unfused_variation(config)):
        raise StartupError(
            f"This {config.model_type} model cannot embed with {variation}; use --engine vllm."
        )
    return family


def fits_fused_decoder(family: Family) -> bool:
    text_config = family.config.get_text_config()
    is_llama_type = text_config.model_type in (*_TEXT_TYPES, family.own_decoder_type)
    return is_llama_type and family.config.model_type in FAMILIES and not _unfused_variation(text_config)


def _family_class(folder: Path, config: Any) -> type[Family]:
    family = FAMILIES.get(config.model_type, Family)
    if issubclass(family, VisionFamily) and family.text_family:
        has_processor = any((folder / name).is_file() for name in _PROCESSOR_FILES)
        return family if has_processor and config.vision_config else family.text_family
    return family


def _unfused_variation(text_config: Any) -> str | None:
    """What a Llama-type decoder has that the fused layers lack."""
    rope = text_config.rope_parameters
    if rope["rope_type"] in _LENGTH_DEPENDENT_ROPES:
        return f"{rope['rope_type']} rotary scaling"
    if rope.get("partial_rotary_factor", 1) != 1:
        return "a partial_rotary_factor"
    if text_config.hidden_act not in ("silu", "swish"):
        return f"the activation {text_config.hidden_act}"
    return None


def _try_settings(family: VisionFamily, processor_kwargs: dict[str, Any]) -> None:
    """A bad value should stop the start, not fail every image later."""
    try:
        family.costliest_image_size()
        family.lay_out(PIL.Image.new("RGB", (64, 16)), cheapest=False)
    except Exception as error:  # the image processor has no one type for a bad value
        raise StartupError(
            f"--mm-processor-kwargs {processor_kwargs} does not work with this model. "
            f"Correct it or leave it out: {error}"
        ) from error
