"""The request fields that ask for structured output and for tool calls."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from .fields import Fields

MAX_TOOLS = 512

Schema = dict[str, Any]
Choices = Annotated[list[str], Field(min_length=1)]
# The reply parser reads a name by these characters.
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]


class NamedSchema(Fields):
    name: str | None = None
    description: str | None = None
    body: Schema | bool = Field(alias="schema")
    strict: bool = False


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    body: Schema | None = Field(None, alias="schema")  # where llama.cpp's clients put it


class StructuredOutputs(Fields):
    json_schema: Schema | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    structural_tag: Any = None
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    disable_fallback: bool = False


class GuidedFields(Fields):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | str | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None
    guided_decoding_backend: str | None = None
    guided_whitespace_pattern: str | None = None
    structural_tag: Any = None


class Function(Fields):
    name: ToolName
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class FunctionName(Fields):
    name: str


class NamedTool(Fields):
    type: Literal["function"] = "function"
    function: FunctionName


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: list[NamedTool]


class ToolSubset(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


def form_of_choice(given: object) -> str:
    if not isinstance(given, dict):
        return "Mode"
    return "ToolSubset" if given.get("type") == "allowed_tools" else "NamedTool"


# Told apart first, so that a refusal speaks only of the form that the caller meant.
ToolChoice = Annotated[
    Annotated[Literal["auto", "none", "required"], Tag("Mode")]
    | Annotated[NamedTool, Tag("NamedTool")]
    | Annotated[ToolSubset, Tag("ToolSubset")],
    Discriminator(form_of_choice),
]


class ToolFields(GuidedFields):
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    functions: list[Any] | None = None
    function_call: Any = None
