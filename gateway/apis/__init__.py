"""The APIs that take a request body. Routes, errors, key checks and the OpenAPI document follow from `APIS`.

Guard workers import this package too, for the parsers, so it must not import the HTTP server.
"""

from . import chat, completions, embeddings, messages, responses, tokens

APIS = (
    chat.API,
    completions.API,
    *responses.APIS,
    embeddings.API,
    messages.API,
    messages.COUNT_TOKENS,
    tokens.TOKENIZE,
    tokens.DETOKENIZE,
)
