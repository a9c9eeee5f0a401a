"""The ways in which models write tool calls. A new one also needs its parser in gateway/replies/parsing/."""

import re
from typing import NamedTuple


class CallStyle(NamedTuple):
    """A call is `opener`, `head` with the tool's name for NAME, the arguments, `tail` and `closer`."""

    opener: str
    head: str
    tail: str = ""
    closer: str = ""
    separator: str = ""  # between two calls
    may_be_bare: bool = False  # the model leaves the opener out
    is_list: bool = False  # one opener, then all calls in a JSON array

    def spell(self, name: str, arguments: str) -> str:
        call = self.head.replace("NAME", name) + arguments + self.tail
        if self.is_list:
            return f"{self.opener}[{call}]"
        return call if self.may_be_bare else self.opener + call + self.closer


_JSON_HEAD = '{"name": "NAME", "arguments": '

HERMES = CallStyle("<tool_call>", f"\n{_JSON_HEAD}", "}", closer="\n</tool_call>", separator="\n")
LLAMA = CallStyle("<|python_tag|>", '{"name": "NAME", "parameters": ', "}", separator="; ", may_be_bare=True)
MISTRAL = CallStyle("[TOOL_CALLS]", _JSON_HEAD, "}", separator=", ", is_list=True)
MISTRAL_ARGS = CallStyle("[TOOL_CALLS]", "NAME[ARGS]")
# For a required call from a model that was not trained on tools: the shortest form that names the tool.
BARE = CallStyle("<tool_call>", _JSON_HEAD, "}", separator="\n", may_be_bare=True)

_BY_PARSER_NAME = {"hermes": HERMES, "llama3_json": LLAMA, "mistral": MISTRAL}
_JINJA_CODE = re.compile(r"\{[{%].*?[%}]\}", re.DOTALL)


def model_style(template: str, parser_name: str | None) -> CallStyle | None:
    style = _BY_PARSER_NAME[parser_name] if parser_name else _style_in(template)
    return MISTRAL_ARGS if style is MISTRAL and "[ARGS]" in template else style


def template_reads(template: str, name: str) -> bool:
    return any(re.search(rf"\b{name}\b", code) for code in _JINJA_CODE.findall(template))


def _style_in(template: str) -> CallStyle | None:
    if MISTRAL.opener in template:
        return MISTRAL
    # Some templates put XML rather than JSON between the same tags.
    if HERMES.opener in template and "<function=" not in template and "<arg_key>" not in template:
        return HERMES
    if LLAMA.opener in template or ("ipython" in template and '"parameters"' in template):
        return LLAMA
    return None
