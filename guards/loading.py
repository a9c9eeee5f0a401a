"""Builds the guards from a model's files. It runs once, in the launcher, and workers inherit the result."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer, TokenizersBackend
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from ..contract.errors import Refusal, StartupError
from ..contract.images import ImagePlanner
from ..contract.model import Limits
from ..contract.settings import Settings
from .apis.body import validate
from .apis.openai import GenerationRequest
from .guard import Guard
from .jobs import JobMaker
from .sampling import DEFAULTED_FIELDS
from .structure import StructureGuard
from .structure.thinking import MARKERS
from .text.chat import ChatGuard
from .text.codec import Codec
from .text.template import ChatTemplate, find_template
from .text.vocabulary import read_vocabulary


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
        reason = str(error).strip().partition("\n")[0]
        raise StartupError(
            f"The tokenizer in {folder} does not load ({reason}); add its tokenizer.json."
        ) from error
    return tokenizer


def load_guard(
    settings: Settings,
    limits: Limits,
    folder: Path,
    planner: ImagePlanner | None,
    *,
    configured_end_ids: int | list[int] | None,
    num_embeddings: int,
    num_logits: int,
) -> Guard:
    tokenizer = load_tokenizer(folder, settings)
    backend = tokenizer.backend_tokenizer
    generation = _generation_config(folder)
    end_ids = generation.get("eos_token_id", configured_end_ids)
    end_ids = [*(end_ids if isinstance(end_ids, list) else [end_ids]), tokenizer.eos_token_id]
    vocabulary = read_vocabulary(
        backend,
        end_ids=[token_id for token_id in end_ids if token_id is not None],
        marker_ids=[backend.token_to_id(planner.image_token)] if planner else [],
        num_embeddings=num_embeddings,
        num_logits=num_logits,
    )
    source = find_template(folder, tokenizer, settings.chat_template, has_processor=planner is not None)
    template = ChatTemplate(source, tokenizer.special_tokens_map) if source else None
    codec = Codec(backend, vocabulary, _delimiters(backend, template) if template else [])
    structure = StructureGuard(vocabulary, backend, source, settings.tool_call_parser)
    if settings.generation_config == "vllm":
        generation = {}
    defaults = _defaults(generation)
    sampling = defaults.model_dump(include=set(DEFAULTED_FIELDS), exclude_none=True)
    return Guard(
        settings,
        limits,
        codec,
        ChatGuard(settings, limits, codec, template, structure, planner, tokenizer.bos_token),
        structure,
        JobMaker(settings, limits, codec, structure, sampling, defaults.max_tokens or limits.max_model_len),
    )


def _delimiters(tokenizer: Tokenizer, template: ChatTemplate) -> list[str]:
    """Added tokens that stand between turns. Some tokenizers, such as DeepSeek's, do not flag them."""
    example = template.plain_example()
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    # Templates look for a thought's markers in past turns.
    return [text for text in added.difference(*MARKERS) if len(text.strip()) > 2 and text in example]


def _generation_config(folder: Path) -> dict[str, Any]:
    file = folder / "generation_config.json"
    try:
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
    except (ValueError, TypeError) as error:
        raise StartupError(f"{file} is not a JSON object ({error}); mend or remove it.") from error


def _defaults(generation: dict[str, Any]) -> GenerationRequest:
    given = {name: generation.get(name) for name in DEFAULTED_FIELDS}
    try:
        return validate(GenerationRequest, given | {"max_tokens": generation.get("max_new_tokens")})
    except Refusal as refusal:
        raise StartupError(
            f"In generation_config.json, {refusal} Or pass --generation-config vllm."
        ) from None
