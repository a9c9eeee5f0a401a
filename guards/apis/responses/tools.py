"""Functions, custom tools and namespaces all become chat's functions. Hosted tools are left out."""

from typing import Any

from ....contract.errors import Code, Refusal, shown
from ....contract.responses import CUSTOM_ARGUMENT, DeclaredTool
from .fields import (
    ChosenTool,
    ChosenTools,
    CustomTool,
    FunctionTool,
    Namespace,
    OtherType,
    ResponsesTool,
    ResponsesToolChoice,
)

Json = dict[str, Any]


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class ToolSet:
    def __init__(self, tools: list[ResponsesTool]) -> None:
        self.functions: list[Json] = []  # chat's `tools`
        self.names: dict[str, str] = {}  # the caller's path for each of them
        self.declared: dict[str, DeclaredTool] = {}
        self.hosted: set[str] = set()
        self.listed = self._add_all(tools, "tools", None)  # the response's `tools`

    def choose(self, choice: ResponsesToolChoice) -> tuple[object, object]:
        """Chat's `tool_choice`, and the response's."""
        if isinstance(choice, ChosenTool):
            return self._chosen(choice, "tool_choice"), _listed_choice(choice)
        if not isinstance(choice, ChosenTools):
            return choice, choice
        served = [tool for tool in choice.tools if tool.type in ("function", "custom")]
        allowed = {"mode": choice.mode, "tools": [self._chosen(tool, "tool_choice") for tool in served]}
        listed = {"type": choice.type, "mode": choice.mode, "tools": list(map(_listed_choice, served))}
        return {"type": choice.type, "allowed_tools": allowed}, listed

    def _chosen(self, choice: ChosenTool, param: str) -> Json:
        if choice.type not in ("function", "custom"):
            message = (
                f"{param} demands the hosted tool {shown(choice.type)}, which this server cannot run. "
                'Choose a function or a custom tool, or send "auto".'
            )
            raise Refusal(Code.UNSUPPORTED_PARAMETER, message, param)
        if choice.name is None:
            raise Refusal(Code.INVALID_VALUE, f"{param} must give the name of each tool.", param)
        name = flat_name(choice.name, choice.namespace)
        namesakes = [flat for flat, tool in self.declared.items() if tool.name == name]
        return {"type": "function", "function": {"name": namesakes[0] if len(namesakes) == 1 else name}}

    def _add_all(self, tools: list[Any], param: str, namespace: Namespace | None) -> list[Json]:
        listed = []
        for index, tool in enumerate(tools):
            if isinstance(tool, OtherType):
                self.hosted.add(tool.type)
            elif isinstance(tool, Namespace):
                members = self._add_all(tool.tools, f"{param}[{index}].tools", tool)
                head = tool.model_dump(include={"type", "name", "description"})
                listed += [head | {"tools": members}] if members else []
            else:
                listed.append(self._add(tool, f"{param}[{index}]", namespace))
        return listed

    def _add(self, tool: FunctionTool | CustomTool, param: str, namespace: Namespace | None) -> Json:
        is_custom, fields = isinstance(tool, CustomTool), set(type(tool).model_fields)
        listed = tool.model_dump(include=fields, exclude_none=is_custom)
        function = _as_function(tool, param) if isinstance(tool, CustomTool) else dict(listed)
        function["name"] = flat_name(tool.name, namespace.name if namespace else None)
        if namespace and namespace.description:
            function["description"] = f"{namespace.description}\n{function['description'] or ''}".strip()
        path = f"tools[{len(self.functions)}]"
        self.names |= {path: param, f"{path}.function": param}
        if is_custom:
            self.names[f"{path}.function.parameters"] = f"{param}.format.definition"
        self.functions.append({"type": "function", "function": function})
        self.declared[function["name"]] = DeclaredTool(
            tool.name, namespace.name if namespace else None, is_custom
        )
        return listed


def _as_function(tool: CustomTool, param: str) -> Json:
    """Open models write their calls as JSON, and a Lark grammar cannot constrain a string's escaped text."""
    text, description = {"type": "string"}, tool.description or ""
    if tool.format and tool.format.type == "grammar":
        if not (tool.format.syntax and tool.format.definition):
            message = f"{param}.format needs a syntax and a definition."
            raise Refusal(Code.INVALID_VALUE, message, f"{param}.format")
        if tool.format.syntax == "regex":
            text["pattern"] = f"^(?:{tool.format.definition})$"
        else:
            description += f"\nThe {CUSTOM_ARGUMENT} must follow this Lark grammar:\n{tool.format.definition}"
    parameters = {
        "type": "object",
        "properties": {CUSTOM_ARGUMENT: text},
        "required": [CUSTOM_ARGUMENT],
        "additionalProperties": False,
    }
    return {"description": description.strip(), "parameters": parameters, "strict": "pattern" in text}


def _listed_choice(choice: ChosenTool) -> Json:
    return choice.model_dump(include=set(ChosenTool.model_fields), exclude_none=True)
