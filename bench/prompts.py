"""Prompts, pictures and schemas that never repeat, so that no cache flatters a server."""

import base64
import io
import random
from typing import Any

from PIL import Image

# Common words, so that each is one token in any English vocabulary.
_ADJECTIVES = ("old", "young", "small", "large", "quiet", "happy", "tired", "brave", "kind", "tall", "wise")
_PEOPLE = ("farmer", "doctor", "teacher", "king", "girl", "boy", "pilot", "artist", "cook", "judge", "queen")
_VERBS = ("found", "sold", "painted", "carried", "lost", "bought", "moved", "made", "saw", "took", "kept")
_THINGS = ("box", "lamp", "book", "boat", "chair", "key", "map", "clock", "rope", "bell", "coat", "stone")
_PLACES = ("river", "market", "bridge", "school", "forest", "station", "garden", "tower", "lake", "road")
_WORDS = _ADJECTIVES + _PEOPLE + _VERBS + _THINGS + _PLACES
_NUM_LABEL_WORDS = 4
_TOKENS_PER_SENTENCE = 10


class Prompts:
    """Equal seeds give equal sequences, which is how every server gets the same load."""

    def __init__(self, seed: str) -> None:
        self._random = random.Random(seed)
        self._serial = self._random.randrange(len(_WORDS) ** _NUM_LABEL_WORDS)

    def passage(self, num_tokens: int) -> str:
        """About that many tokens. It opens with a serial number spelt in words, lowest digit first."""
        self._serial += 1
        digits = (self._serial // len(_WORDS) ** place % len(_WORDS) for place in range(_NUM_LABEL_WORDS))
        label = " ".join(_WORDS[digit] for digit in digits)
        num_sentences = (num_tokens - _NUM_LABEL_WORDS) // _TOKENS_PER_SENTENCE
        return " ".join([f"{label}.", *(self._sentence() for _ in range(num_sentences))])

    def story_request(self, num_tokens: int) -> str:
        """About that many tokens once a chat template and its system message are around it."""
        return f"{self.passage(num_tokens - 36)} Continue this story at length."

    def picture(self, width: int, height: int) -> dict[str, Any]:
        """A content part that holds smooth random colours."""
        coarse = Image.frombytes("RGB", (16, 16), self._random.randbytes(16 * 16 * 3))
        file = io.BytesIO()
        coarse.resize((width, height)).save(file, "JPEG", quality=90)
        url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
        return {"type": "image_url", "image_url": {"url": url}}

    def schema(self, min_tokens: int) -> dict[str, Any]:
        """A list of records that cannot be finished in `min_tokens`, so a guided reply is not cut short."""
        text, number, choice = self._random.sample(_THINGS, 3)
        fields = {
            text: {"type": "string"},
            number: {"type": "integer"},
            choice: {"enum": self._random.sample(_PLACES, 4)},
        }
        return _record({"records": {"type": "array", "items": _record(fields), "minItems": min_tokens // 4}})

    def _sentence(self) -> str:
        parts = map(self._random.choice, (_ADJECTIVES, _PEOPLE, _VERBS, _THINGS, _PLACES))
        return "The {} {} {} a {} near the {}.".format(*parts)


def _record(fields: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
