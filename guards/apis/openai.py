"""The request bodies: every field that is honoured, with its type and range."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from .fields import Fields
from .structure_fields import GuidedFields, ToolFields

MAX_CHOICES = 128


def _whole(value: object) -> object:
    # JSON has one kind of number, and some clients write 20 as 20.0.
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _as_parts(value: object) -> object:
    """Content as a list of parts, however it was written."""
    parts = _listed(value)
    if not isinstance(parts, list):
        return parts
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


def _as_text(value: object) -> object:
    # Clients send numbers and objects as `user`. It only labels a log record, so none is refused.
    return value if value is None else str(value)


def _as_url_object(value: object) -> object:
    return {"url": value} if isinstance(value, str) else value


_WHOLE = BeforeValidator(_whole)  # after the bounds, or the OpenAPI document would lose them

Integer = Annotated[int, _WHOLE]
NumTopLogprobs = Annotated[int, Field(ge=-1), _WHOLE]  # --max-logprobs gives the upper bound
Penalty = Annotated[float, Field(ge=-2, le=2)]
ShortText = Annotated[str, Field(min_length=1, max_length=1024)]
ListOfStops = Annotated[list[ShortText], Field(max_length=64)]
Stops = Annotated[ListOfStops, BeforeValidator(_listed, ShortText | ListOfStops)]


class ImageUrl(Fields):
    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"


class Part(Fields):
    type: str
    text: str | None = None
    refusal: str | None = None
    thinking: "str | list[Part] | None" = None
    reasoning: str | None = None
    image_url: Annotated[ImageUrl | None, BeforeValidator(_as_url_object, ImageUrl | str)] = None
    image_embeds: str | dict[str, str] | None = None


class CalledFunction(Fields):
    name: str
    arguments: str | dict[str, Any] = "{}"


class PastToolCall(Fields):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[Part] | None, BeforeValidator(_as_parts, str | list[Part | str] | None)] = None
    refusal: str | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[PastToolCall] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ModelRequest(Fields):
    model: str | None = None


class Conversation(ModelRequest, ToolFields):
    messages: Annotated[list[Message], Field(min_length=1)]
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    reasoning_effort: str | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class GenerationRequest(ModelRequest, GuidedFields):
    """None means that the model's generation_config.json decides."""

    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, le=2**31), _WHOLE] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = Field(default_factory=dict)
    allowed_token_ids: Annotated[list[Integer], Field(min_length=1)] | None = None
    bad_words: Annotated[list[ShortText], Field(max_length=1024)] = Field(default_factory=list)
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64), _WHOLE] | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES), _WHOLE] = 1

    max_tokens: Annotated[int, Field(ge=0), _WHOLE] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1), _WHOLE] | None = None
    min_tokens: Annotated[int, Field(ge=0), _WHOLE] = 0
    ignore_eos: bool = False
    stop: Stops = Field(default_factory=list)
    stop_token_ids: Annotated[list[Integer], Field(max_length=1024)] = Field(default_factory=list)
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: Annotated[int, Field(ge=-1), _WHOLE] | None = None

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    cache_salt: Annotated[str, Field(max_length=1024)] = ""
    user: Annotated[str | None, BeforeValidator(_as_text, Any)] = None


class ChatRequest(Conversation, GenerationRequest):
    max_tokens: Annotated[int, Field(ge=1), _WHOLE] | None = None
    logprobs: bool = False
    top_logprobs: NumTopLogprobs = 0
    include_reasoning: bool = True


class ElasticChatRequest(ChatRequest):
    """Its `max_tokens` need not fit beside the prompt: the reply then ends with the context."""


class CompletionRequest(GenerationRequest):
    prompt: Annotated[Any, Field(description="A string, token ids, or a list of either.")]
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: NumTopLogprobs | None = None
    prompt_logprobs: NumTopLogprobs | None = None


class EmbeddingRequest(ModelRequest):
    input: Annotated[Any, Field(description="A string, token ids, or a list of either.")]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1), _WHOLE] | None = None
    truncate_prompt_tokens: Annotated[int, Field(ge=-1), _WHOLE] | None = None
    add_special_tokens: bool | None = None  # by default to text, and not to token ids
    # vLLM's fields, with the values that are served.
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "little"
    truncation_side: Literal["right"] = "right"
    normalize: bool | None = None
    use_activation: bool | None = None
    stream: Literal[False] = False
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64), _WHOLE] | None = None  # for aiming injected faults
    cache_salt: Annotated[str, Field(max_length=1024)] = ""
    user: Annotated[str | None, BeforeValidator(_as_text, Any)] = None


class TokenizeText(ModelRequest):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChat(Conversation):
    return_token_strs: bool = False


class CountChat(TokenizeChat):
    """It is answered with only `input_tokens`."""


class DetokenizeRequest(ModelRequest):
    tokens: list[Integer]
