"""vLLM's /tokenize and /detokenize."""

from functools import partial

from ...guards.apis.body import validate
from ...guards.apis.openai import DetokenizeRequest, TokenizeChat, TokenizeText
from .api import Api, Json
from .openai import OPENAI


def _parse_tokenize(document: Json) -> TokenizeChat | TokenizeText:
    if document.get("messages") is not None:
        return validate(TokenizeChat, document)
    return validate(TokenizeText, document)


TOKENIZE = Api(
    name="tokenize",
    path="/tokenize",
    summary="The token ids of a text or of a conversation",
    bodies=(TokenizeText, TokenizeChat),
    parse=_parse_tokenize,
    dialect=OPENAI,
)
DETOKENIZE = Api(
    name="detokenize",
    path="/detokenize",
    summary="The text of token ids",
    bodies=(DetokenizeRequest,),
    parse=partial(validate, DetokenizeRequest),
    dialect=OPENAI,
)
