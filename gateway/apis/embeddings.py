"""Embeddings."""

from base64 import b64encode
from functools import partial
from struct import unpack

from ...guards.apis.body import validate
from ...guards.apis.openai import EmbeddingRequest
from .api import Api, BodyEncoder, Json
from .openai import OPENAI


class EmbeddingEncoder(BodyEncoder):
    def whole(self) -> Json:
        num_tokens = self._cursor.num_prompt_tokens
        data = (
            {"object": "embedding", "index": index, "embedding": self._vector(reader.job_state.embedding)}
            for index, reader in enumerate(self._cursor.readers)
        )
        return {
            "id": f"embd-{self._request_id}",
            "object": "list",
            "model": self._model,
            "data": data,
            "usage": {"prompt_tokens": num_tokens, "total_tokens": num_tokens},
        }

    def _vector(self, embedding: bytes) -> str | list[float]:
        if self._cursor.options.is_base64:
            return b64encode(embedding).decode()
        return list(unpack(f"<{len(embedding) // 4}f", embedding))


API = Api(
    name="embeddings",
    path="/v1/embeddings",
    summary="A vector for each input, if the server runs an embedding model",
    bodies=(EmbeddingRequest,),
    parse=partial(validate, EmbeddingRequest),
    encoder=EmbeddingEncoder,
    dialect=OPENAI,
)
