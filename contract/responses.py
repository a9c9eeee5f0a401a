"""What a guard worker tells the gateway of a Responses request, as `ReplyOptions.extras`."""

import msgspec


class Item(msgspec.Struct, frozen=True, array_like=True):
    """One item of a conversation, as the API lists it."""

    id: str
    json: bytes


class DeclaredTool(msgspec.Struct, frozen=True):
    """A tool as the caller declared it. The model sees each as a function with one flat name."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class ResponseOptions(msgspec.Struct, frozen=True, kw_only=True):
    settings: bytes  # a JSON object: the request's fields that a response repeats
    store: bool = False
    background: bool = False
    thinks_in_summary: bool = False  # the thought goes in a reasoning item's summary, not in its content
    tools: dict[str, DeclaredTool] = {}  # by flat name
    hosted_tools: tuple[str, ...] = ()  # the types that were left out
    items: list[Item] = []  # the whole conversation, if it is to be stored


CUSTOM_ARGUMENT = "input"  # a custom tool is a function of this one string
