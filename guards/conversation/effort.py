"""`reasoning_effort` as a template's variables. Templates know different levels, and some raise on others."""

import contextlib
from typing import Any

from ...contract.errors import Code, Refusal, shown
from ..text.template import ChatTemplate
from .turns import text_part

LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


class Effort:
    def __init__(self, template: ChatTemplate) -> None:
        def prompt(**variables: Any) -> str | None:
            with contextlib.suppress(Exception):  # a template is a program, and may raise anything
                turns = [{"role": "user", "content": [text_part("Hi")]}]
                return template.render(turns, variables, add_generation_prompt=True)
            return None

        self._switches = ["enable_thinking"]
        if "thinking" in template.source and prompt(thinking=True) != prompt(thinking=False):
            self._switches.append("thinking")
        self._is_read = "reasoning_effort" in template.source
        unknown = prompt(reasoning_effort="unknown") if self._is_read else None
        prompts = {level: prompt(reasoning_effort=level) for level in LEVELS if self._is_read}
        # A template may put its default in place of a level that it does not know.
        self._levels = [
            level for level, text in prompts.items() if text and (text != unknown or level in text.lower())
        ]

    def variables(self, effort: str | None) -> dict[str, Any]:
        if effort is None:
            return {}
        if effort not in LEVELS and not self._is_read:
            message = f"reasoning_effort is {shown(effort)}, but it must be one of {', '.join(LEVELS)}."
            raise Refusal(Code.INVALID_VALUE, message, "reasoning_effort")
        switches = dict.fromkeys(self._switches, effort != "none")
        return switches | {"reasoning_effort": self._nearest(effort)} if self._is_read else switches

    def _nearest(self, effort: str) -> str:
        """Of two that are equally near, the higher. Only `none` turns thinking off."""
        if effort not in LEVELS:
            return effort
        levels = [level for level in reversed(self._levels) if level != "none" or effort == "none"]
        return min(levels, key=lambda level: abs(LEVELS.index(level) - LEVELS.index(effort)), default=effort)
