"""A model's chat template, and the shapes of content that it understands."""

import contextlib
import inspect
from pathlib import Path
from typing import Any

import jinja2
from transformers import ProcessorMixin
from transformers.utils.chat_template_utils import render_jinja_template

from ...contract.errors import Code, Refusal, StartupError

Turn = dict[str, Any]

_PROBE = "PROBE-TEXT"
_TURNS_AROUND = {  # the roles before and after each role in a short, legal conversation
    "system": ([], ["user"]),
    "user": ([], []),
    "assistant": (["user"], ["user"]),
    "tool": (["user", "assistant"], []),
}
RESERVED_VARIABLES = {"messages", *inspect.signature(render_jinja_template).parameters} - {"documents"}


def find_template(folder: Path, tokenizer: Any, override: str | None, *, has_processor: bool) -> str | None:
    if override is not None:
        if "{" in override:
            return override
        try:
            return Path(override).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise StartupError(
                f"--chat-template cannot be read ({error}); give a UTF-8 Jinja file."
            ) from error
    found = ProcessorMixin.get_processor_dict(folder)[0].get("chat_template") if has_processor else None
    found = found or tokenizer.chat_template
    template: str | None = found.get("default") if isinstance(found, dict) else found
    return template


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, Any]) -> None:
        self.source = source
        self._special_tokens = special_tokens
        parts = [{"type": "text", "text": _PROBE}]
        self._takes_text = {role for role in _TURNS_AROUND if self._understands(role, _PROBE)}
        self._takes_parts = {role for role in _TURNS_AROUND if self._understands(role, parts)}

    def render(
        self, turns: list[Turn], variables: dict[str, Any], content_format: str = "auto", /, **options: Any
    ) -> str:
        """Each turn's content is a list of parts, or None. Raises whatever the template raises."""
        if reserved := sorted(variables.keys() & RESERVED_VARIABLES):
            message = f"chat_template_kwargs cannot set {reserved[0]}; use the request's own field."
            raise Refusal(Code.INVALID_VALUE, message, "chat_template_kwargs")
        shaped = [
            {**turn, "content": self._shape(turn["role"], turn["content"], content_format)} for turn in turns
        ]
        return self._render(shaped, **{**variables, **options})

    def plain_example(self) -> str:
        """A few turns of text, which show what the template writes between turns."""
        parts = [{"type": "text", "text": "text"}]
        for roles in (["system", "user", "assistant", "user"], ["user", "assistant", "user"], ["user"]):
            with contextlib.suppress(Exception):  # a template is a program, and may raise anything
                return self.render(
                    [{"role": role, "content": parts} for role in roles], {}, add_generation_prompt=True
                )
        return ""

    def _render(self, turns: list[Turn], **variables: Any) -> str:
        variables = {**self._special_tokens, **variables}
        return str(render_jinja_template([turns], chat_template=self.source, **variables)[0][0])

    def _shape(
        self, role: str, parts: list[dict[str, str]] | None, content_format: str
    ) -> str | list[dict[str, str]] | None:
        if parts is None:
            return None
        if content_format == "openai" or any(part["type"] != "text" for part in parts):
            return [part if part["type"] == "text" else {"type": "image"} for part in parts]
        text = "\n".join(part["text"] for part in parts)
        if content_format == "string":
            return text
        if role == "user" and role in self._takes_parts and len(parts) > 1:
            return parts
        # For the other roles, some templates read only the first part.
        needs_parts = role in self._takes_parts and role not in self._takes_text
        return [{"type": "text", "text": text}] if needs_parts else text

    def _understands(self, role: str, content: object) -> bool:
        """Whether the template renders this form of content. Some print a list's repr, or drop a string."""
        before, after = _TURNS_AROUND[role]
        for filler in ("text", [{"type": "text", "text": "text"}]):
            turns: list[Turn] = [{"role": other, "content": filler} for other in (*before, role, *after)]
            turns[len(before)]["content"] = content
            try:
                text = self._render(turns)
            except jinja2.TemplateSyntaxError as error:
                message = f"The chat template is not valid Jinja (line {error.lineno}: {error}); fix it."
                raise StartupError(message) from error
            except Exception:  # a template is a program, and may raise anything
                continue
            return _PROBE in text and f"'{_PROBE}'" not in text and f'"text": "{_PROBE}"' not in text
        return False
