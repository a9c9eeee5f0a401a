"""A request's sampling values, with the model's defaults filled in and every token id checked."""

from typing import Any

from ..contract.errors import Code, Refusal, shown
from ..contract.jobs import Sampling
from .apis.openai import GenerationRequest
from .text.codec import Codec, check_token_ids

DEFAULTED_FIELDS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_MIN_TEMPERATURE = 1e-5  # dividing by less would overflow, and the result is greedy anyway


def read_sampling(
    request: GenerationRequest, defaults: dict[str, Any], codec: Codec, *, is_guided: bool
) -> Sampling:
    given = {name: value for name in DEFAULTED_FIELDS if (value := getattr(request, name)) is not None}
    values = defaults | given
    if values.get("temperature", 1) < _MIN_TEMPERATURE:
        values["temperature"] = 0.0
    values["top_k"] = max(0, values.get("top_k", 0))

    vocabulary = codec.vocabulary
    logit_bias = {_token_id(key): bias for key, bias in request.logit_bias.items()}
    check_token_ids(list(logit_bias), vocabulary.num_logits, "logit_bias")
    check_token_ids(request.allowed_token_ids or [], vocabulary.num_sampleable, "allowed_token_ids")
    bad_words = _bad_words(request.bad_words, codec)
    if request.ignore_eos and is_guided:
        # A grammar cannot go on past an end token, so here ignoring them means never choosing them.
        bad_words += tuple((token_id,) for token_id in vocabulary.end_ids)
    return Sampling(
        **values,
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        logit_bias=logit_bias,
        allowed_token_ids=tuple(sorted(set(request.allowed_token_ids)))
        if request.allowed_token_ids
        else None,
        bad_words=bad_words,
        min_tokens=request.min_tokens,
    )


def read_stop_token_ids(request: GenerationRequest, codec: Codec) -> tuple[int, ...]:
    check_token_ids(request.stop_token_ids, codec.vocabulary.num_logits, "stop_token_ids")
    return tuple(sorted({*request.stop_token_ids, *(() if request.ignore_eos else codec.vocabulary.end_ids)}))


def _token_id(key: str) -> int:
    try:
        return int(key)
    except ValueError:
        message = (
            f"logit_bias has the key {shown(key)}, but keys must be token ids. POST /tokenize gives them."
        )
        raise Refusal(Code.INVALID_VALUE, message, "logit_bias") from None


def _bad_words(words: list[str], codec: Codec) -> tuple[tuple[int, ...], ...]:
    """A word has other tokens after a space than elsewhere. Whitespace alone is taken as it is."""
    forms = {word for word in words if word.isspace()}
    forms |= {space + word.lstrip() for word in words for space in ("", " ") if not word.isspace()}
    spellings = {tuple(codec.encode_within_text(form)) for form in forms}
    return tuple(sorted(ids for ids in spellings if ids and ids[-1] < codec.vocabulary.num_logits))
