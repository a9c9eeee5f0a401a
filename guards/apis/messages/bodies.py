"""The request bodies. A sampling field that chat also has is checked once it is translated."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ..fields import Fields
from ..openai import Integer
from ..structure_fields import Schema


def _as_blocks(value: object) -> object:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


class Source(Fields):
    type: str
    data: str | None = None
    url: str | None = None
    content: "Blocks | None" = None


class Block(Fields):
    """Each type has some of the fields."""

    type: Literal[
        "text",
        "image",
        "document",
        "search_result",
        "thinking",
        "redacted_thinking",
        "tool_use",
        "tool_result",
        "tool_reference",
    ]
    text: str | None = None
    source: Source | str | None = None
    title: str | None = None
    context: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: "Blocks | None" = None
    is_error: bool = False
    tool_name: str | None = None


Blocks = Annotated[list[Block], BeforeValidator(_as_blocks, str | list[Block])]


class InputMessage(Fields):
    role: Literal["user", "assistant", "system"]
    content: Blocks


class MessagesTool(Fields):
    type: str = "custom"
    name: str | None = None
    description: str | None = None
    input_schema: Schema | None = None
    input_examples: list[Any] | None = None
    strict: bool = False


class MessagesToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[Integer, Field(ge=0)] | None = None
    display: str | None = None


class OutputFormat(Fields):
    type: Literal["json_schema"]
    body: Schema = Field(alias="schema")


class OutputConfig(Fields):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class Metadata(Fields):
    user_id: str | None = None


class CountTokensRequest(Fields):
    model: str | None = None
    system: Blocks = Field(default_factory=list)
    messages: Annotated[list[InputMessage], Field(min_length=1)]
    tools: list[MessagesTool] = Field(default_factory=list)
    tool_choice: MessagesToolChoice = MessagesToolChoice(type="auto")
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the older name of `output_config.format`


class MessagesRequest(CountTokensRequest):
    max_tokens: Annotated[Integer, Field(ge=1)]
    stop_sequences: list[str] = Field(default_factory=list)
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: Integer | None = None
    metadata: Metadata = Metadata()
