"""The answer to a request to compact a conversation."""

import base64
import secrets
import time

import msgspec

from ....contract.errors import Code, Refusal
from ..api import BodyEncoder, Json
from .encoder import usage_of


class CompactionEncoder(BodyEncoder):
    def whole(self) -> Json:
        cursor, reader = self._cursor, self._cursor.readers[0]
        if reader.choice.finish_reason == "length":
            message = (
                f"The summary did not end within the {cursor.num_completion_tokens} tokens that there was "
                "room for. Compact a shorter conversation."
            )
            raise Refusal(Code.CONTEXT_LENGTH_EXCEEDED, message, "input")
        summary = {
            "id": f"cmp_{secrets.token_hex(24)}",
            "type": "compaction",
            "encrypted_content": base64.b64encode(reader.content.encode()).decode(),
        }
        return {
            "id": f"resp_{secrets.token_hex(24)}",
            "object": "response.compaction",
            "created_at": int(time.time()),
            "output": [*msgspec.json.decode(cursor.options.extras, type=list[msgspec.Raw]), summary],
            "usage": usage_of(
                cursor.num_prompt_tokens, cursor.num_cached_tokens, cursor.num_completion_tokens, 0
            ),
        }
