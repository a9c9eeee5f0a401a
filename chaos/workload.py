"""The seeded requests: text, images, schemas, tools, choices, long prompts, and some that must be refused."""

import base64
import io
import itertools
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

from PIL import Image

from .apis.messages import MESSAGES
from .apis.responses import RESPONSES
from .history import DRILL, Case

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
POISON_SEEDS = 2**40  # and above; ordinary cases have lower ones

_LONG_PROMPT_TOKENS = (1100, 1300)  # three steps of a CPU engine
_POISON_TOKENS = 64  # enough that it cannot finish on the one token that each restart yields
_DRILL_TOKENS = 16
_WORDS = ("boat", "keel", "storm", "crew", "harbour", "wave", "rope", "tide", "lantern", "café", "海", "⛵")
TEXT = " ".join(_WORDS)
_VESSEL = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 8},
        "masts": {"type": "integer", "minimum": 0, "maximum": 9},
        "hull": {"enum": ["wood", "steel"]},
    },
    "required": ["name", "masts", "hull"],
    "additionalProperties": False,
}


def _image_part(url: str) -> dict[str, object]:
    return {"type": "image_url", "image_url": {"url": url, "detail": "low"}}


_EXTRAS: list[dict[str, object]] = [{}, {"stop": ["the", "rs"]}, {"frequency_penalty": 0.5, "min_tokens": 8}]
_MISTAKES: dict[str, dict[str, object]] = {
    "invalid_value": {"top_k": 0.5},
    "token_id_out_of_range": {"logit_bias": {"99999999": 1}},
    "context_length_exceeded": {"max_tokens": 10**9},
    "invalid_schema": {"guided_json": {"properties": {"age": "old"}}},
    "invalid_image": {"messages": [{"role": "user", "content": [_image_part("data:image/png;base64,AAAA")]}]},
}


class ServedModel(NamedTuple):
    """What the workload must know of the model that is served."""

    has_images: bool
    max_model_len: int
    word_ids: list[int]  # the tokens of `TEXT`
    is_exact: bool


class Workload:
    has_decode_steps = True

    def __init__(self, seed: int, model: ServedModel) -> None:
        self._random = random.Random(f"workload {seed}")
        self._model = model
        self._shared_seed = self._random.randrange(POISON_SEEDS)
        self._makers = [
            self._text,
            self._schema,
            self._choices,
            self._tool,
            self._bad,
            self._completion,
            self._long,
            self._message,
            self._response,
            self._background,
        ]
        if model.has_images:
            self._makers.insert(1, self._image)
        self._poison_seeds = itertools.count(POISON_SEEDS)

    @property
    def num_kinds(self) -> int:
        return len(self._makers)

    def cases(self) -> Iterator[Case]:
        """Each kind in turn, without end."""
        return (make() for make in itertools.cycle(self._makers))

    def poison(self) -> Case:
        """Harmless, until a fault is tied to its seed."""
        case = self._random.choice([self._plain, self._plain, self._long])()
        fields = {"seed": next(self._poison_seeds), "max_tokens": _POISON_TOKENS, "ignore_eos": True}
        return Case("poison", case.route, case.body | fields, "request_quarantined")

    def drill(self) -> Case:
        case = self._long()
        return Case(DRILL, case.route, case.body | {"max_tokens": _DRILL_TOKENS, "ignore_eos": True})

    def evaluation(self, num_prompts: int) -> list[Case]:
        """Different prompts with one seed, as an evaluation sends them. None is ever sent again."""
        seed = self._random.randrange(POISON_SEEDS)
        return [
            Case("evaluation", CHAT, self._chat(f"{number}. {self._sentence()}", seed=seed))
            for number in range(num_prompts)
        ]

    def _plain(self) -> Case:
        return Case("text", CHAT, self._chat(self._sentence()))

    def _long(self) -> Case:
        room = max(1, self._model.max_model_len - _POISON_TOKENS)
        prompt = self._random.choices(
            self._model.word_ids, k=min(self._random.randint(*_LONG_PROMPT_TOKENS), room)
        )
        return Case("long", COMPLETIONS, self._sampling() | {"prompt": prompt} | self._if_exact(logprobs=0))

    def _text(self) -> Case:
        return Case("text", CHAT, self._chat(self._sentence(), **self._random.choice(_EXTRAS)))

    def _choices(self) -> Case:
        return Case(
            "choices", CHAT, self._chat(self._sentence(), n=3, temperature=1) | self._if_exact(logprobs=True)
        )

    def _completion(self) -> Case:
        # It repeats itself, which gives speculation something to guess.
        return Case("completion", COMPLETIONS, self._sampling() | {"prompt": self._sentence() * 3})

    def _message(self) -> Case:
        body = self._chat(self._sentence(), system="Be brief.", stop_sequences=["the end"])
        return Case("message", MESSAGES, body)

    def _schema(self) -> Case:
        response_format = {"type": "json_schema", "json_schema": {"name": "vessel", "schema": _VESSEL}}
        return Case(
            "schema", CHAT, self._chat(self._sentence(), response_format=response_format, max_tokens=64)
        )

    def _tool(self) -> Case:
        tools = [{"type": "function", "function": {"name": "launch", "parameters": _VESSEL}}]
        return Case(
            "tool", CHAT, self._chat(self._sentence(), tools=tools, tool_choice="required", max_tokens=80)
        )

    def _image(self) -> Case:
        blur = Image.frombytes("RGB", (4, 4), self._random.randbytes(48)).resize(
            (96, 64), Image.Resampling.BILINEAR
        )
        blur.save(file := io.BytesIO(), "JPEG")
        url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
        content = [_image_part(url), {"type": "text", "text": self._sentence()}]
        return Case("image", CHAT, self._chat(content) | self._if_exact(logprobs=True))

    def _response(self, name: str = "response", **fields: object) -> Case:
        body = self._sampling()
        body["max_output_tokens"] = body.pop("max_tokens")
        if not fields and self._random.random() < 0.5:
            tools = [{"type": "function", "name": "launch", "parameters": _VESSEL}]
            fields = {"tools": tools, "tool_choice": "required", "max_output_tokens": 80}
        return Case(name, RESPONSES, body | {"input": self._sentence(), **fields})

    def _background(self) -> Case:
        return self._response("background", background=True, max_output_tokens=64, ignore_eos=True)

    def _bad(self) -> Case:
        code, fields = self._random.choice(list(_MISTAKES.items()))
        return Case("bad", CHAT, self._chat(self._sentence()) | fields, code)

    def _chat(self, content: object, **fields: object) -> dict[str, Any]:
        return self._sampling() | {"messages": [{"role": "user", "content": content}], **fields}

    def _sampling(self) -> dict[str, Any]:
        return {
            "seed": self._random.choice([self._shared_seed, self._random.randrange(POISON_SEEDS)]),
            "temperature": self._random.choice([0, 0.7, 1]),
            "top_k": self._random.choice([0, 20]),
            "top_p": 1,  # a tie at the edge of the nucleus could not be verified from outside
            "max_tokens": self._random.randint(8, 48),
            "return_token_ids": True,
        }

    def _if_exact(self, **fields: object) -> dict[str, object]:
        return fields if self._model.is_exact else {}

    def _sentence(self) -> str:
        return (
            "Tell a story about "
            + " ".join(self._random.choices(_WORDS, k=self._random.randint(2, 24)))
            + ". "
        )
