"""What the guards need to know of a model. It is read from its files, whichever engine will run it."""

import copy
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from tokenizers import normalizers
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    TokenizersBackend,
)
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from ..contract.embedding import EmbeddingConfig, read_embedding_config
from ..contract.errors import StartupError
from ..contract.images import ImagePlanner
from ..contract.model import Vocabulary, context_length_of
from ..contract.settings import Settings
from .images.processor import ProcessorPlanner
from .text.template import find_template
from .text.vocabulary import read_vocabulary


@dataclass(frozen=True)
class ModelFacts:
    """Each fact is read when it is first used, and may then raise StartupError. No weights are needed."""

    settings: Settings
    folder: Path
    # Gives each image's cost in tokens. An engine supplies it, since it cuts images into that engine's input.
    image_planner: ImagePlanner | None = None

    @classmethod
    def with_processor(cls, settings: Settings, folder: Path) -> "ModelFacts":
        """For an engine that runs the model's own processor on whole images."""
        facts = cls(settings, folder)
        if facts.has_vision and settings.max_images:
            return cls(settings, folder, ProcessorPlanner(folder, settings))
        return facts

    @cached_property
    def config(self) -> Any:
        try:
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=self.settings.trust_remote_code)
        except Exception as error:  # transformers and its validators raise many types
            raise StartupError(
                f"The config.json in {self.folder} does not load ({_first_line(error)}); "
                "choose a model that transformers can load."
            ) from error

    @property
    def context_length(self) -> int | None:
        return context_length_of(self.config.get_text_config())

    @cached_property
    def has_vision(self) -> bool:
        return getattr(self.config, "vision_config", None) is not None

    @cached_property
    def embedding(self) -> EmbeddingConfig | None:
        """None for a model that generates text."""
        return read_embedding_config(self.folder, self.config, self.settings)

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = load_tokenizer(self.folder, self.settings)
        if self.embedding and self.embedding.lowercases:
            backend = tokenizer.backend_tokenizer
            own = [backend.normalizer] if backend.normalizer else []
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
        return tokenizer

    @cached_property
    def template_source(self) -> str | None:
        override = self.settings.chat_template
        return find_template(self.folder, self.tokenizer, override, has_processor=self.has_vision)

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        file = self.folder / "generation_config.json"
        try:
            return dict(json.loads(file.read_bytes())) if file.is_file() else {}
        except (ValueError, TypeError) as error:
            raise StartupError(f"{file} is not a JSON object ({error}); fix or remove it.") from error

    @cached_property
    def vocabulary(self) -> Vocabulary:
        backend, planner = self.tokenizer.backend_tokenizer, self.image_planner
        markers = [planner.image_token, planner.placeholder_token] if planner else []
        num_embeddings, num_logits = self._count_embeddings_and_logits()
        return read_vocabulary(
            backend,
            end_ids=self._end_ids(),
            marker_ids=[backend.token_to_id(marker) for marker in markers],
            num_embeddings=num_embeddings,
            num_logits=num_logits,
        )

    def _end_ids(self) -> list[int]:
        configured = getattr(self.config.get_text_config(), "eos_token_id", None)
        given = self.generation_config.get("eos_token_id", configured)
        end_ids = [*(given if isinstance(given, list) else [given]), self.tokenizer.eos_token_id]
        return [token_id for token_id in end_ids if token_id is not None]

    def _count_embeddings_and_logits(self) -> tuple[int, int]:
        """Some models have more rows than `vocab_size`, so the model is built, without weights, to count."""
        auto_class: Any
        size = self.config.get_text_config().vocab_size
        if self.has_vision and type(self.config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            auto_class = AutoModelForImageTextToText
        elif type(self.config) in MODEL_FOR_CAUSAL_LM_MAPPING and not self.embedding:
            auto_class = AutoModelForCausalLM
        else:  # it has no head, or its code is not in transformers
            return size, size
        try:
            with torch.device("meta"):
                model = auto_class.from_config(copy.deepcopy(self.config))
        except ImportError:  # its code needs a package, such as timm, that only vLLM's environment has
            return size, size
        return len(model.get_input_embeddings().weight), len(model.get_output_embeddings().weight)


def load_tokenizer(folder: Path, settings: Settings) -> Any:
    try:
        # Where mistral-common is installed, transformers prefers its class, which has no `backend_tokenizer`.
        if get_tokenizer_config(folder).get("tokenizer_class") == "MistralCommonBackend":
            tokenizer = TokenizersBackend.from_pretrained(folder)
        else:
            tokenizer = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=settings.trust_remote_code, mistral_format=False
            )
        # A tokenizer.json may carry the lengths that it was trained with.
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
    except Exception as error:  # transformers and tokenizers raise many types
        raise StartupError(
            f"The tokenizer in {folder} does not load ({_first_line(error)}); add its tokenizer.json."
        ) from error
    return tokenizer


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
