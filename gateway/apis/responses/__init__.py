"""The Responses API's wire format. Its routes are in `gateway/responses/`."""

from ....guards.apis.responses.fields import ResponsesRequest
from ....guards.apis.responses.request import parse
from ..api import Api
from ..openai import OPENAI

API = Api(
    name="responses",
    path="/v1/responses",
    summary="A response, or with `stream` its events",
    bodies=(ResponsesRequest,),
    parse=parse,
    dialect=OPENAI,
)
