"""The Responses API's wire format. Its routes are in `gateway/responses/`."""

from ....guards.apis.responses.compaction import CompactRequest, parse_compaction
from ....guards.apis.responses.fields import ResponsesRequest
from ....guards.apis.responses.request import parse
from ..api import Api
from ..openai import OPENAI
from .compaction import CompactionEncoder

API = Api(
    name="responses",
    path="/v1/responses",
    summary="A response, or with `stream` its events",
    bodies=(ResponsesRequest,),
    parse=parse,
    dialect=OPENAI,
)
COMPACT = Api(
    name="compact",
    path="/v1/responses/compact",
    summary="A conversation's summary, as items for the next request's input",
    bodies=(CompactRequest,),
    parse=parse_compaction,
    encoder=CompactionEncoder,
    dialect=OPENAI,
)
APIS = (API, COMPACT)
