"""The ways in which models write tool calls and thought. To add one, add an entry to FORMATS or THOUGHTS."""

# ruff: noqa: RUF001  # DeepSeek's markers have full-width bars

from typing import TYPE_CHECKING, Literal, NamedTuple

from msgspec.structs import replace

from .structure import CallFormat, Channels, Literals, Tags


class Format(NamedTuple):
    parsers: tuple[str, ...]  # its names for --tool-call-parser, which are vLLM's
    calls: CallFormat
    mentions: tuple[str, ...] = ()  # a template that renders no calls is known by holding all of these
    channels: Channels | None = None


class Thought(NamedTuple):
    parsers: tuple[str, ...]  # its names for --reasoning-parser, which are vLLM's
    opener: str
    closer: str


_JSON_HEAD = '{"name": "$name", "arguments": '
_PYTHON = CallFormat(heads=("$name",), arguments=Literals("()", "=", ", "), separator=", ", is_list=True)
_LLAMA = CallFormat(
    opener="<|python_tag|>",
    heads=('{"name": "$name", "parameters": ',),
    tail="}",
    separator="; ",
    may_be_bare=True,
)
_MISTRAL_HEADS = ("$name[ARGS]", "$name[CALL_ID]$id[ARGS]")
_DEEPSEEK = CallFormat(opener="<｜tool▁calls▁begin｜>", closer="<｜tool▁calls▁end｜>", separator="\n")


def _tagged_json(tag: str) -> CallFormat:
    return CallFormat(opener=f"<{tag}>", heads=(f"\n{_JSON_HEAD}",), tail="}", closer=f"\n</{tag}>")


def _json_list(opener: str, closer: str = "") -> CallFormat:
    return CallFormat(opener=opener, closer=closer, tail="}", separator=", ", is_list=True)


def _function_tags(tag: str, padding: str) -> CallFormat:
    return CallFormat(
        opener=f"<{tag}>",
        heads=("\n<function=$name>",),
        arguments=Tags("\n<parameter=$key>", "</parameter>", padding),
        tail="\n</function>",
        closer=f"\n</{tag}>",
    )


def _invoke_tags(tag: str, prefix: str = "", attribute: str = "") -> CallFormat:
    return CallFormat(
        opener=f"<{tag}>",
        heads=(f'\n<{prefix}invoke name="$name">',),
        arguments=Tags(f'\n<{prefix}parameter name="$key"{attribute}>', f"</{prefix}parameter>"),
        tail=f"\n\n</{prefix}invoke>",
        separator="",
        closer=f"\n</{tag}>",
    )


def _dsml(tag: str, space: str = "") -> CallFormat:
    return _invoke_tags(f"｜DSML｜{space}{tag}", f"｜DSML｜{space}", ' string="$is_string"')


def _gemma(opener: str, closer: str, quote: str) -> CallFormat:
    arguments = Literals("{}", ":", ",", quote)
    return CallFormat(
        opener=opener, closer=closer, heads=("call:$name",), arguments=arguments, sorts_keys=True
    )


HERMES = _tagged_json("tool_call")
# For a model that was not trained on tools: the shortest form that names the tool.
BARE = CallFormat(opener="<tool_call>", tail="}", separator="\n", may_be_bare=True)

# The first entry that fits a template is taken. Entries that share a name are versions of one format.
FORMATS = (
    Format(
        ("qwen3_coder", "qwen3_xml", "step3p5"),
        _function_tags("tool_call", "\n"),
        mentions=("<tool_call>", "<function="),
    ),
    Format(("mimo",), _function_tags("tool_call", "")),
    Format(("seed_oss",), _function_tags("seed:tool_call", "")),
    Format(
        ("glm45", "glm47", "poolside_v1", "ling3"),
        CallFormat(
            opener="<tool_call>",
            heads=("$name",),
            arguments=Tags("\n<arg_key>$key</arg_key>\n<arg_value>", "</arg_value>"),
            closer="\n</tool_call>",
        ),
        mentions=("<tool_call>", "<arg_key>"),
    ),
    Format(("hermes", "qwen3_json", "granite4"), HERMES, mentions=("<tool_call>",)),
    Format(("longcat",), _tagged_json("longcat_tool_call")),
    Format(
        ("granite",),
        replace(_json_list("<|tool_call|>"), misspelt_opener="<tool_call>"),
        mentions=("<|tool_call|>",),
    ),
    Format(("jamba",), _json_list("<tool_calls>", "</tool_calls>")),
    Format(("minimax",), replace(_tagged_json("tool_calls"), separator="")),
    Format(("minimax_m2",), _invoke_tags("minimax:tool_call")),
    Format(
        ("mistral",),
        CallFormat(opener="[TOOL_CALLS]", heads=_MISTRAL_HEADS),
        mentions=("[TOOL_CALLS]", "[ARGS]"),
    ),
    Format(("mistral",), CallFormat(opener="[TOOL_CALLS]", heads=_MISTRAL_HEADS[::-1])),
    Format(
        ("mistral",),
        replace(_json_list("[TOOL_CALLS]"), heads=(_JSON_HEAD, *_MISTRAL_HEADS)),
        mentions=("[TOOL_CALLS]",),
    ),
    Format(
        ("pythonic", "llama4_pythonic"),
        replace(_PYTHON, opener="<|python_start|>", closer="<|python_end|>", may_be_bare=True),
        mentions=("[func_name1(",),
    ),
    Format(("llama3_json", "llama4_json"), _LLAMA, mentions=("ipython", '"parameters"')),
    Format(
        ("lfm2",),
        replace(_PYTHON, opener="<|tool_call_start|>", closer="<|tool_call_end|>"),
        mentions=("List of tools: ",),
    ),
    Format(
        ("olmo3",),
        replace(
            _PYTHON, opener="<function_calls>", closer="</function_calls>", separator="\n", is_list=False
        ),
    ),
    Format(("gemma4",), _gemma("<|tool_call>", "<tool_call|>", '<|"|>')),
    Format(("functiongemma",), _gemma("<start_function_call>", "<end_function_call>", "<escape>")),
    Format(
        ("deepseek_v3",),
        replace(
            _DEEPSEEK,
            heads=("<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n",),
            tail="\n```<｜tool▁call▁end｜>",
        ),
        mentions=("<｜tool▁calls▁begin｜>", "```json"),
    ),
    Format(
        ("deepseek_v31",),
        replace(_DEEPSEEK, heads=("<｜tool▁call▁begin｜>$name<｜tool▁sep｜>",), tail="<｜tool▁call▁end｜>"),
    ),
    Format(("deepseek_v32",), _dsml("function_calls")),
    Format(("deepseek_v4",), _dsml("tool_calls")),
    Format(("deepseek_v41",), _dsml("calls", space=" ")),
    Format(
        ("kimi_k2",),
        CallFormat(
            opener="<|tool_calls_section_begin|>",
            heads=("<|tool_call_begin|>$name<|tool_call_argument_begin|>",),
            written_name="functions.$name:$number",
            tail="<|tool_call_end|>",
            separator="",
            closer="<|tool_calls_section_end|>",
        ),
        mentions=("<|tool_calls_section_begin|>",),
    ),
    Format(
        ("openai",),
        CallFormat(heads=("",)),
        channels=Channels(
            start="<|start|>assistant",
            header_ends=("<|message|>",),
            ends=("<|end|>", "<|call|>", "<|return|>"),
            thought="<|channel|>analysis<|message|>",
            texts=("<|channel|>final<|message|>", "<|channel|>commentary<|message|>"),
            calls=(
                " to=functions.$name<|channel|>commentary json<|message|>",
                "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>",
            ),
            recipient=r"to=([\w.:/-]+)",
        ),
    ),
    Format(
        ("muse_glimmer",),
        _invoke_tags("atem:function_calls", "atem:"),
        channels=Channels(
            start="<|start|>assistant",
            header_ends=("<|message|>",),
            ends=("<|eom|>", "<|eot|>"),
            thought=" to=self<|message|>",
            texts=(" to=user<|message|>", " to=commentary<|message|>"),
            calls=(" to=$name<|message|>",),
            recipient=r"to=([\w.:/-]+)",
        ),
    ),
    Format(
        ("inkling",),
        CallFormat(heads=('{"name":"$name","args":',), tail="}", sorts_keys=True),
        channels=Channels(
            start="<|message_model|>",
            header_ends=("<|content_thinking|>", "<|content_text|>", "<|content_invoke_tool_json|>"),
            ends=("<|end_message|>",),
            thought="<|content_thinking|>",
            texts=("<|content_text|>",),
            calls=("$name<|content_invoke_tool_json|>",),
            recipient=r"^([\w.:/-]+)",
        ),
    ),
)

THINK_PARSERS = (
    *("deepseek_r1", "deepseek_v3", "deepseek_v4", "deepseek_v41", "glm45", "glm47", "holo2", "kimi_k2"),
    *("ling3", "mimo", "minimax_m2", "minimax_m2_append_think", "nemotron_v3", "olmo3", "poolside_v1"),
    *("qwen3", "step3", "step3p5", "granite_thinking_parser"),
)

THOUGHTS = (
    Thought(("seed_oss",), "<seed:think>", "</seed:think>"),
    Thought(("minimax_m3",), "<mm:think>", "</mm:think>"),
    Thought(THINK_PARSERS, "<think>", "</think>"),
    Thought(("mistral",), "[THINK]", "[/THINK]"),
    Thought(("gemma4",), "<|channel>thought", "<channel|>"),
    Thought(("granite",), "Here is my thought process:", "Here is my response:"),
)

# Channels hold both thought and calls, so either flag chooses the whole format.
CHANNEL_PARSERS = {"openai_gptoss": "openai", "muse_glimmer": "muse_glimmer", "inkling": "inkling"}

if TYPE_CHECKING:  # a type checker cannot follow choices that are computed
    ToolCallParser = str
    ReasoningParser = str
else:
    ToolCallParser = Literal[*sorted({name for entry in FORMATS for name in entry.parsers})]
    ReasoningParser = Literal[
        *sorted({name for entry in THOUGHTS for name in entry.parsers} | {*CHANNEL_PARSERS})
    ]
