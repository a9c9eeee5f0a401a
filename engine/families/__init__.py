"""The supported model families. A new one is a file with a `@register` class, and its import here."""

from pathlib import Path
from typing import Any

import PIL.Image

from ...contract.embedding import EmbeddingConfig
from ...contract.errors import StartupError
from .base import FAMILIES, Family, VisionFamily
from .embedding import embedding_family_for
from .idefics3 import Idefics3 as Idefics3
from .llava import Llava as Llava
from .llava_next import LlavaNext as LlavaNext
from .mllama import Mllama as Mllama
from .qwen_vl import Qwen25VL as Qwen25VL

_TEXT_TYPES = [model_type for model_type, family in FAMILIES.items() if family is Family]
_LENGTH_DEPENDENT_ROPES = ("dynamic", "longrope")


def family_for(folder: Path, config: Any, processor_kwargs: dict[str, Any]) -> Family:
    name = f"{(config.architectures or [type(config).__name__])[0]} (model type {config.model_type})"
    if config.model_type not in FAMILIES:
        raise StartupError(
            f"{name} is not supported. Use --engine vllm, or a model of type {', '.join(FAMILIES)}."
        )
    decoder_type = config.get_text_config().model_type
    if decoder_type not in (*_TEXT_TYPES, FAMILIES[config.model_type].own_decoder_type):
        raise StartupError(
            f"{name} has a language model of type {decoder_type}, which is not supported. "
            f"Use --engine vllm, or a model built on {', '.join(_TEXT_TYPES)}."
        )
    _check_decoder(name, config.get_text_config())
    family = FAMILIES[config.model_type](folder, config, processor_kwargs)
    if processor_kwargs and isinstance(family, VisionFamily):
        _try_settings(family, processor_kwargs)
    return family


def family_for_embedding(folder: Path, config: Any, embedding: EmbeddingConfig) -> Family:
    family = embedding_family_for(folder, config, embedding, _TEXT_TYPES)
    if embedding.is_causal:
        _check_decoder(f"This {config.model_type} model", config)
    return family


def _check_decoder(name: str, text_config: Any) -> None:
    """Refuse the variations that our layers lack. The parity check's short prompt would miss some."""
    rope = text_config.rope_parameters
    if rope["rope_type"] in _LENGTH_DEPENDENT_ROPES:
        reason = f"{rope['rope_type']} rotary scaling, which makes cached keys depend on the text's length"
    elif rope.get("partial_rotary_factor", 1) != 1:
        reason = "a partial_rotary_factor, which rotates only part of each head"
    elif text_config.hidden_act not in ("silu", "swish"):
        reason = f"the activation {text_config.hidden_act} instead of silu"
    else:
        return
    raise StartupError(f"{name} is not supported with {reason}; use --engine vllm, or see docs/models.md.")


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
