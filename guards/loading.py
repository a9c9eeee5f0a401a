"""Builds the guards from a model's facts. It runs once, in the launcher, and workers inherit the result."""

from typing import Any

from tokenizers import Tokenizer

from ..contract.errors import Refusal, StartupError
from ..contract.formats import THOUGHTS
from ..contract.model import Limits
from .apis.body import validate
from .apis.openai import GenerationRequest
from .chat import ChatGuard
from .conversation import Renderer
from .embeddings import EmbeddingGuard
from .guard import Guard
from .jobs import JobMaker
from .model_facts import ModelFacts
from .sampling import DEFAULTED_FIELDS
from .structure import StructureGuard
from .text.codec import Codec
from .text.template import ChatTemplate


def load_guard(facts: ModelFacts, limits: Limits) -> Guard:
    settings, tokenizer, source = facts.settings, facts.tokenizer, facts.template_source
    backend = tokenizer.backend_tokenizer
    template = ChatTemplate(source, tokenizer.special_tokens_map) if source else None
    codec = Codec(backend, facts.vocabulary, _delimiters(backend, template) if template else [])
    structure = StructureGuard(
        facts.vocabulary, backend, source, settings.tool_call_parser, settings.reasoning_parser
    )
    image_token = facts.image_planner.image_token if facts.image_planner else None
    renderer = Renderer(template, settings, codec, structure, image_token) if template else None
    defaults = _defaults({} if settings.generation_config == "vllm" else facts.generation_config)
    sampling = defaults.model_dump(include=set(DEFAULTED_FIELDS), exclude_none=True)
    return Guard(
        settings,
        limits,
        codec,
        ChatGuard(facts, limits, codec, renderer),
        structure,
        JobMaker(settings, limits, codec, structure, sampling, defaults.max_tokens),
        EmbeddingGuard(facts.embedding, codec) if facts.embedding else None,
    )


def _delimiters(tokenizer: Tokenizer, template: ChatTemplate) -> list[str]:
    """Added tokens that stand between turns. Some tokenizers, such as DeepSeek's, do not flag them."""
    example = template.plain_example()
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    # Thinking markers are left out, since templates must find them in earlier turns.
    added = added.difference(*((thought.opener, thought.closer) for thought in THOUGHTS))
    return [text for text in added if len(text.strip()) > 2 and text in example]


def _defaults(generation: dict[str, Any]) -> GenerationRequest:
    given = {name: generation.get(name) for name in DEFAULTED_FIELDS}
    try:
        return validate(GenerationRequest, given | {"max_tokens": generation.get("max_new_tokens")})
    except Refusal as refusal:
        raise StartupError(
            f"In generation_config.json, {refusal} Or pass --generation-config vllm."
        ) from None
