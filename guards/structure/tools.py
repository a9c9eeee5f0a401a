"""Which tools a reply may call, and the schemas of their arguments."""

from typing import Any, NamedTuple

from ...contract.errors import Code, Refusal, shown
from ..apis.structure_fields import Function, GuidedFields, NamedTool, ToolFields, ToolSubset
from .schemas.lowering import Node
from .schemas.schema import invalid_schema

MAX_CALLS = 32  # in one enforced reply, so that a model that repeats itself still comes to an end

NO_ARGUMENTS: Node = {"type": "object", "properties": {}}


class ToolOffer(NamedTuple):
    functions: dict[int, Function]  # those that may be called, by their index in `tools`
    needs_call: bool
    max_calls: int

    @property
    def is_strict(self) -> bool:
        return any(function.strict for function in self.functions.values())


def read_offer(request: GuidedFields) -> ToolOffer | None:
    """None if the reply may call nothing."""
    if not isinstance(request, ToolFields):
        return None
    _refuse_legacy_fields(request)
    indices = _indices(request)
    choice = request.tool_choice
    if isinstance(choice, NamedTool):
        mode, names = "named", [choice.function.name]
    elif isinstance(choice, ToolSubset):
        mode, names = choice.allowed_tools.mode, [tool.function.name for tool in choice.allowed_tools.tools]
    else:
        mode, names = choice, [] if choice == "none" else list(indices)
    needs_call = mode in ("named", "required")
    for name in names:
        if name not in indices:
            message = (
                f"tool_choice names {shown(name)}, but tools has {shown(list(indices))}. Choose from those."
            )
            raise Refusal(Code.INVALID_VALUE, message, "tool_choice")
    if not names and needs_call:
        message = "tool_choice requires a call, but there is no tool to call. List one in tools."
        raise Refusal(Code.INVALID_VALUE, message, "tool_choice")
    functions = {indices[name]: request.tools[indices[name]].function for name in names}
    max_calls = MAX_CALLS if request.parallel_tool_calls and mode != "named" else 1
    return ToolOffer(functions, needs_call, max_calls) if functions else None


def parameters_field(index: int) -> str:
    return f"tools[{index}].function.parameters"


def arguments_schema(function: Function, param: str) -> dict[str, Any]:
    """Arguments are always an object, whether or not the schema says so."""
    schema = function.parameters or NO_ARGUMENTS
    kinds = schema.get("type", "object")
    if kinds != "object" and not (isinstance(kinds, list) and "object" in kinds):
        raise invalid_schema(param, "#/type", f'it is {shown(kinds)}, but arguments must have type "object"')
    return {**schema, "type": "object"}


def without_invented_arguments(lowered: Node) -> Node:
    """Forbid arguments that the function does not list, even if its schema would allow them."""
    is_plain = lowered.keys() <= {"type", "properties", "required", "$defs"} and "properties" in lowered
    if is_plain and lowered["properties"].keys() >= set(lowered.get("required", ())):
        return {**lowered, "additionalProperties": False}
    return {**lowered, "type": "object"}


def _indices(request: ToolFields) -> dict[str, int]:
    indices: dict[str, int] = {}
    for index, tool in enumerate(request.tools):
        if indices.setdefault(tool.function.name, index) != index:
            message = f"Two tools are named {shown(tool.function.name)}. Give each its own name."
            raise Refusal(Code.INVALID_VALUE, message, f"tools[{index}].function.name")
    return indices


def _refuse_legacy_fields(request: ToolFields) -> None:
    for param, is_given, successor in (
        ("functions", bool(request.functions), "tools"),
        ("function_call", request.function_call not in (None, "none", "auto"), "tool_choice"),
    ):
        if is_given:
            message = f"{param} is deprecated and not supported. Use {successor}."
            raise Refusal(Code.UNSUPPORTED_PARAMETER, message, param)
