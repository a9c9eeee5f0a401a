"""The body of a Responses request. Chat's other sampling fields, such as `seed`, are taken as well."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from ..fields import Fields
from ..openai import Integer
from ..structure_fields import MAX_TOOLS, Schema, ToolName, form_of_choice

_MAX_ITEMS = 16384

Id = Annotated[str, Field(max_length=256)]
Label = Annotated[str, Field(max_length=512)]


class OtherType(Fields):
    """Anything of a type that is not served. Its user refuses it, or leaves it out."""

    type: Label


def _by_type(tags: dict[str, str], default: str) -> Discriminator:
    """Tells the members of a union apart first, so that a refusal speaks only of the one that was meant."""

    def tag_of(given: object) -> str:
        kind = (given.get("type") or default) if isinstance(given, dict) else default
        return tags.get(str(kind), "OtherType")

    return Discriminator(tag_of)


class ContentPart(Fields):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: Literal["auto", "low", "high", "original"] = "auto"


_TEXT_OR_LIST = Discriminator(lambda given: "List" if isinstance(given, list) else "Text")
Content = Annotated[Annotated[str, Tag("Text")] | Annotated[list[ContentPart], Tag("List")], _TEXT_OR_LIST]


class MessageItem(Fields):
    type: Literal["message"] = "message"
    id: Id | None = None
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningText(Fields):
    text: str


class ReasoningItem(Fields):
    type: Literal["reasoning"]
    id: Id | None = None
    summary: list[ReasoningText] = Field(default_factory=list)
    content: list[ReasoningText] = Field(default_factory=list)


class CallItem(Fields):
    id: Id | None = None
    call_id: str
    name: str
    namespace: str | None = None


class FunctionCallItem(CallItem):
    type: Literal["function_call"]
    arguments: str


class CustomCallItem(CallItem):
    type: Literal["custom_tool_call"]
    input: str


class CallOutputItem(Fields):
    type: Literal["function_call_output", "custom_tool_call_output"]
    id: Id | None = None
    call_id: str
    output: Content


class CompactionItem(Fields):
    type: Literal["compaction"]
    id: Id | None = None
    encrypted_content: str


class ItemReference(Fields):
    type: Literal["item_reference"] = "item_reference"
    id: Id


_ITEM_TAGS = {
    "message": "MessageItem",
    "reasoning": "ReasoningItem",
    "function_call": "FunctionCallItem",
    "custom_tool_call": "CustomCallItem",
    "function_call_output": "CallOutputItem",
    "custom_tool_call_output": "CallOutputItem",
    "compaction": "CompactionItem",
    "item_reference": "ItemReference",
}
ITEM_TYPES = tuple(_ITEM_TAGS)


def _tag_of_item(given: object) -> str:
    if not isinstance(given, dict):
        return "MessageItem"
    implied = "item_reference" if "id" in given and "role" not in given else "message"
    return _ITEM_TAGS.get(str(given.get("type") or implied), "OtherType")


WholeItem = MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | CallOutputItem | CompactionItem
InputItem = Annotated[
    Annotated[MessageItem, Tag("MessageItem")]
    | Annotated[ReasoningItem, Tag("ReasoningItem")]
    | Annotated[FunctionCallItem, Tag("FunctionCallItem")]
    | Annotated[CustomCallItem, Tag("CustomCallItem")]
    | Annotated[CallOutputItem, Tag("CallOutputItem")]
    | Annotated[CompactionItem, Tag("CompactionItem")]
    | Annotated[ItemReference, Tag("ItemReference")]
    | Annotated[OtherType, Tag("OtherType")],
    Discriminator(_tag_of_item),
]
Items = Annotated[list[InputItem], Field(max_length=_MAX_ITEMS)]
Input = Annotated[Annotated[str, Tag("Text")] | Annotated[Items, Tag("List")], _TEXT_OR_LIST]


class FunctionTool(Fields):
    type: Literal["function"] = "function"
    name: ToolName
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False


class CustomFormat(Fields):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class CustomTool(Fields):
    type: Literal["custom"]
    name: ToolName
    description: str | None = None
    format: CustomFormat | None = None


_TOOL_TAGS = {"function": "FunctionTool", "custom": "CustomTool"}
NamespacedTool = Annotated[
    Annotated[FunctionTool, Tag("FunctionTool")]
    | Annotated[CustomTool, Tag("CustomTool")]
    | Annotated[OtherType, Tag("OtherType")],
    _by_type(_TOOL_TAGS, "function"),
]


class Namespace(Fields):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: list[NamespacedTool] = Field(max_length=MAX_TOOLS)


ResponsesTool = Annotated[
    Annotated[FunctionTool, Tag("FunctionTool")]
    | Annotated[CustomTool, Tag("CustomTool")]
    | Annotated[Namespace, Tag("Namespace")]
    | Annotated[OtherType, Tag("OtherType")],
    _by_type(_TOOL_TAGS | {"namespace": "Namespace"}, "function"),
]


class ChosenTool(Fields):
    type: Label
    name: str | None = None
    namespace: str | None = None


class ChosenTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[ChosenTool] = Field(max_length=MAX_TOOLS)


ResponsesToolChoice = Annotated[
    Annotated[Literal["auto", "none", "required"], Tag("Mode")]
    | Annotated[ChosenTool, Tag("NamedTool")]
    | Annotated[ChosenTools, Tag("ToolSubset")],
    Discriminator(form_of_choice),
]


class TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "answer"
    description: str | None = None
    body: Schema | None = Field(default=None, alias="schema")
    strict: bool = False


class TextOptions(Fields):
    format: TextFormat = TextFormat()
    verbosity: Literal["low", "medium", "high"] = "medium"


class ReasoningOptions(Fields):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    summary: Literal["auto", "concise", "detailed", "none"] | None = None


class ResponsesRequest(Fields):
    model: str | None = None
    input: Input = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: Id | None = None

    tools: list[ResponsesTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: ResponsesToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()

    max_output_tokens: Annotated[Integer, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_logprobs: Annotated[Integer, Field(ge=0, le=20)] = 0
    include: list[str] = Field(default_factory=list)
    truncation: Literal["auto", "disabled"] = "disabled"

    stream: bool = False
    store: bool = True
    background: bool = False

    metadata: Annotated[dict[Label, Label], Field(max_length=16)] = Field(default_factory=dict)
    max_tool_calls: Integer | None = None  # it counts only calls of hosted tools
    prompt_cache_key: Label | None = None
    safety_identifier: Label | None = None
    client_metadata: Any = None
    stream_options: Any = None
