"""The manual's list of architectures, which the sweep writes."""

import re
import textwrap
from collections import defaultdict
from pathlib import Path

import transformers

_PAGE = Path(__file__).parents[3] / "docs" / "architectures.md"
_HEADINGS = {
    "exact": "Served and bit-exact",
    "served": "Served",
    "refused": "Refused",
    "not built": "Not tried",
}
_TEXT = """\
# Architectures

`make sweep` writes this page. It builds a small random checkpoint of {total} causal language
models, all that transformers {version} has but `mllama`, and runs each on
[the general backbone](models.md#two-backbones), on a CPU.
The names are the `model_type` in `config.json`. A published checkpoint may set options that the small one
lacks, so the server [checks the real one](models.md#right-or-refused) when it starts.

The {num_served} that are served gave the tokens of `generate` in float32, and its five highest
log-probabilities to within 0.002: alone, in a mixed batch, in chunks, and resumed in the middle of a reply.

## Served and bit-exact

These {num_exact} also gave the same bits in all four ways, in float32 and in bfloat16.

{exact}

## Served

These are [not bit-exact](models.md#which-models-are-bit-exact).

{served}

## Refused

The start stops with one sentence that gives the reason. `--engine vllm` serves many of them.

| The model | Model types |
| --- | --- |
{refused}

## Not tried

The sweep could not make a small checkpoint of these that `generate` runs.

{not_built}
"""


def write_list(verdicts):
    by_kind, by_reason = defaultdict(list), defaultdict(list)
    for model_type, verdict in sorted(verdicts.items()):
        by_kind[verdict.kind].append(model_type)
        if verdict.kind == "refused":
            by_reason[_gist(verdict.reason)].append(model_type)
    _PAGE.write_text(
        _TEXT.format(
            total=len(verdicts),
            version=transformers.__version__,
            num_served=len(by_kind["exact"] + by_kind["served"]),
            num_exact=len(by_kind["exact"]),
            exact=_paragraph(by_kind["exact"]),
            served=_paragraph(by_kind["served"]),
            refused="\n".join(f"| {reason} | {_names(each)} |" for reason, each in sorted(by_reason.items())),
            not_built=_paragraph(by_kind["not built"]),
        )
    )


def listed_verdicts():
    sections = dict(
        re.findall(r"^## ([^\n]+)\n(.*?)(?=^## |\Z)", _PAGE.read_text(), re.MULTILINE | re.DOTALL)
    )
    return {
        name: kind
        for kind, heading in _HEADINGS.items()
        for name in re.findall(r"`([\w-]+)`", sections[heading])
    }


def _gist(reason):
    """What a refusal says of the model, without what is particular to one checkpoint."""
    if "differ from transformers'" in reason:
        return "Fails the comparison at start"
    gist = re.sub(r"^\S+( \(model type \S+\))? | \(.*|(, so |; |\. ).*", "", reason)
    return gist[0].upper() + gist[1:]


def _names(model_types):
    return ", ".join(f"`{each}`" for each in model_types)


def _paragraph(model_types):
    return textwrap.fill(_names(model_types), 120, break_on_hyphens=False)
