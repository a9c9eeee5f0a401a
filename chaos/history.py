"""Everything that a chaos run saw. The checkers and the timeline read this and nothing else.

Times are seconds since the server was started.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import msgspec

from ..contract.errors import StartupError

VERSION = 2
DOUBLE_NAN = "inject nan twice into requests that share a seed"  # the name of a nemesis operation
DRILL = "drill"  # the name of the case that only drills send
STANDBY_LOST = "standby lost"  # among a blow's causes, though it is no fault

Manner = Literal["whole", "stream", "slow", "hang_up", "impatient"]
Purpose = Literal["reference", "load", "evaluation", "poison", "retry", "probe"]


class Case(msgspec.Struct, frozen=True):
    """A request that is sent many times."""

    name: str
    route: str
    body: dict[str, Any]
    refusal: str | None = None  # the error code that it must get


class Said(msgspec.Struct):
    """What the server sent for one choice of a request."""

    text: str = ""  # the content; in version 1, the other parts too
    token_ids: list[int] = []
    finish_reasons: list[str] = []  # exactly one, if all is well
    # The reasoning, and each call's name and arguments. Only the order within a part is promised.
    parts: dict[str, str] = {}
    logprobs: list[float] = []  # asked for only where they must be equal bit for bit
    vector: list[float] = []  # for an input to embed, in place of all the above

    @property
    def texts(self) -> dict[str, str]:
        return {"content": self.text} | self.parts


class Event(msgspec.Struct, frozen=True, array_like=True):
    """One event of a background response."""

    number: int
    type: str
    delta: str


class Attempt(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One client operation: a case sent once, from invocation to completion."""

    case: int
    purpose: Purpose
    manner: Manner
    lane: int  # the user that sent it, which Jepsen calls the process
    began_at: float
    ended_at: float = 0.0
    # In order, each of: "done", an error code, "hung up", "cut off", "timed out".
    endings: list[str] = []
    choices: dict[int, Said] = {}
    usage: tuple[int, int] | None = None  # prompt and completion tokens
    heard_at: list[float] = []  # when tokens or an ending came
    probe_of: tuple[int, int] | None = None  # the attempt and choice whose difference it tests for a tie
    events: list[Event] = []  # of a background response, over all its connections, without heartbeats
    num_reconnections: int = 0


class Blow(msgspec.Struct, frozen=True):
    """One operation of the nemesis, with the fewest and most faults of each kind that it may cause."""

    name: str
    at: float
    ended_at: float
    causes: dict[str, tuple[int, int]] = {}
    num_restarts: int = 0  # while it lasted
    num_met: int = 0  # how many requests the operation's last fault affected


class Drill(msgspec.Struct, frozen=True, kw_only=True):
    """One crash under a lone stream with a long prompt, and what it cost."""

    at: float
    kind: str
    attempt: int
    num_faults: int
    num_recomputed: int  # tokens
    num_damaged_pages: int
    page_tokens: int  # 0 unless the server must have kept each of the stream's finished pages
    standby_pids: list[int]  # before the crash
    next_pids: list[int]  # of the engine after it


class Sample(msgspec.Struct, frozen=True):
    """One poll of the server's health, status and memory."""

    at: float
    live: int  # the statuses of /health/live and /health; 0 if there was no answer
    health: int
    num_ready: int  # engines, just before that
    num_restarts: int
    gateway_bytes: int
    launcher_bytes: int
    is_idle: bool = False  # the engines were ready with nothing to run, and no child process was busy
    num_recomputed: int = 0  # tokens, since the gateway started


class Census(msgspec.Struct, frozen=True):
    """The resources that an idle server holds, counted to find leaks."""

    num_descriptors: int  # the gateway's, but for connections and those of its children
    stray_processes: list[int]
    metrics: dict[str, float]


class Remains(msgspec.Struct, frozen=True):
    """What is left once the server has exited."""

    exit_code: int | None
    processes: list[int]
    files: list[str]  # temporary, or shared memory


class GatewayDeath(msgspec.Struct, frozen=True):
    """A `kill -9` of the gateway, after which another server was started on its --state-dir."""

    at: float
    ready_at: float
    num_resumed: int  # background responses, as the next server's log has it


class History(msgspec.Struct, kw_only=True):
    version: int = VERSION
    model: str
    seed: int
    vector_tolerance: float = 0.0  # the rounding that is excused, as a share of a vector's length
    is_exact: bool = False  # the engines promise the same bits after a fault, so no tie is excused
    max_pause_s: float = 0.0  # the longest that a drill may pause its stream, if there is a limit
    cases: list[Case] = []
    attempts: list[Attempt] = []
    blows: list[Blow] = []
    drills: list[Drill] = []
    samples: list[Sample] = []
    ready_at: float | None = None
    draining_at: float | None = None
    before: Census | None = None
    after: Census | None = None
    census_at: float | None = None  # of `after`
    gateway_deaths: list[GatewayDeath] = []  # all come after the census, since each resets the metrics
    remains: Remains | None = None
    mishaps: list[str] = []  # the errors that aborted the run

    def add_case(self, case: Case) -> int:
        self.cases.append(case)
        return len(self.cases) - 1

    def named_attempts(self) -> Iterator[tuple[str, Attempt]]:
        for number, attempt in enumerate(self.attempts):
            yield f"request {number} ({self.cases[attempt.case].name}, at {attempt.began_at} s)", attempt

    def save(self, path: Path) -> None:
        path.write_bytes(msgspec.json.encode(self))

    @classmethod
    def load(cls, path: Path) -> "History":
        try:
            data = path.read_bytes()
            if (version := msgspec.json.decode(data, type=_HistoryHeader).version) > VERSION:
                raise StartupError(f"{path} has format version {version}; upgrade Selfright to read it.")
            return msgspec.json.decode(data, type=cls)
        except (OSError, msgspec.DecodeError) as error:
            raise StartupError(
                f"{path} cannot be read ({error}); give a chaos run's history.json."
            ) from error


def total(metrics: dict[str, float], series: str) -> float:
    """Over all of its labels."""
    return sum(value for name, value in metrics.items() if name == series or name.startswith(f"{series}/"))


class _HistoryHeader(msgspec.Struct):
    version: int
