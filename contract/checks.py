"""The messages between the gateway and a guard worker."""

import msgspec

from .errors import Code, Problem
from .images import ImageUnit
from .jobs import Job
from .model import Capacity
from .structure import Expectation, ReplyFormat, ToolCall

Route = str  # the name of an API in `gateway/apis/`, or OPENAPI_ROUTE
OPENAPI_ROUTE = "openapi"


class Check(msgspec.Struct, frozen=True, tag=True):
    """A request's body, unparsed: even reading a large one is work that must not hold up the gateway."""

    route: Route
    body: bytes
    capacity: Capacity
    fallback_seed: int = 0
    fetched: dict[str, bytes] = {}  # images by URL
    items: dict[str, list[bytes]] | None = None  # what `NeedsItems` asked for, as JSON, by the id asked

    @property
    def num_bytes(self) -> int:
        items = (item for found in (self.items or {}).values() for item in found)
        return len(self.body) + sum(map(len, self.fetched.values())) + sum(map(len, items))


class Verify(msgspec.Struct, frozen=True, tag=True):
    """A finished choice, to be checked against the schema or the tools that its request gave."""

    expectation: Expectation
    content: str
    tool_calls: list[ToolCall]


class Echo(msgspec.Struct, frozen=True):
    """A prompt as the caller wrote it, which may differ from the text of its tokens."""

    text: str
    offsets: list[int]  # of each token, in characters


class ReplyOptions(msgspec.Struct, frozen=True, kw_only=True):
    """What the request asks of the gateway, not of the engine."""

    stream: bool = False
    include_usage: bool = False
    continuous_usage: bool = False
    stop: tuple[str, ...] = ()
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    include_reasoning: bool = True
    num_logprobs: int | None = None
    num_prompt_logprobs: int | None = None
    echo: bool = False
    echoes: tuple[Echo | None, ...] = ()  # for each prompt that is echoed; None if it is token ids
    drops_first_space: bool = False
    is_base64: bool = False  # for embeddings
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    reply_format: ReplyFormat = ReplyFormat()
    expectation: Expectation | None = None
    adapter: str = ""  # the LoRA adapter that answers, whose name is then the reply's `model`
    user: str | None = None  # the caller's name for its end user, for the log
    extras: bytes = b""  # for the API's encoder, from its parser
    one_token_per_delta: bool = False  # so that the deltas do not depend on when they are read


class Checked(msgspec.Struct, frozen=True, tag=True):
    """A request that the engine can serve: a job for each choice of each prompt."""

    jobs: list[Job]
    units: dict[str, ImageUnit]
    fingerprint: str  # equal for a retry, even if the server picks another seed
    options: ReplyOptions = ReplyOptions()
    unknown_fields: tuple[str, ...] = ()


class NeedsImages(msgspec.Struct, frozen=True, tag=True):
    """Fetch these and ask again. A worker does not wait for a network."""

    params_by_url: dict[str, str]


class NeedsItems(msgspec.Struct, frozen=True, tag=True):
    """Read these from the store of responses, and ask again."""

    response_id: str | None  # all its items, in order
    params_by_item_id: dict[str, str]


class Answered(msgspec.Struct, frozen=True, tag=True):
    """The guards needed no engine. `body` is the reply's JSON, if there is one."""

    body: bytes = b""


class Attempting(msgspec.Struct, frozen=True, tag=True):
    """The worker asks to begin work that may be slow, crash or hang. It names the error to give if so."""

    activity: str
    code: Code
    param: str | None
    timeout_s: float
    is_costly: bool = False  # it is known to take long


class Permission(msgspec.Struct, frozen=True, tag=True):
    """The answer to `Attempting`. Without it, the worker drops its task."""

    is_granted: bool


class Idle(msgspec.Struct, frozen=True, tag=True):
    """The worker has started, or has dropped its task."""


ToGuard = Check | Verify
FromGuard = Checked | NeedsImages | NeedsItems | Answered | Problem | Attempting | Idle
