"""Everything that the supervisor and an engine say to each other."""

import msgspec

from .arrays import Array
from .errors import Problem
from .faults import Fault, Injection
from .images import ImageUnit
from .jobs import Job, Output
from .model import Capacity


class Baseline(msgspec.Struct, frozen=True):
    """What the first engine measured and chose. Every later engine must match it."""

    capacity: Capacity
    canary_logprobs: list[float]
    attention_backend: str = ""
    has_cuda_graphs: bool = False
    num_cache_blocks: int = 0  # as vLLM counts them
    exact_on: str = ""  # if the first engine was exact, its processor


class Start(msgspec.Struct, frozen=True, tag=True):
    """The first frame to each rank."""

    slot: int  # which of this machine's devices, or which share of its cores
    rank: int
    rendezvous_path: str | None  # a file through which several ranks find each other
    baseline: Baseline | None
    is_standby: bool = False
    kept_path: str | None = None  # the file in which this rank's engines keep their pages for the next


class TakeOver(msgspec.Struct, frozen=True, tag=True):
    """The second frame to each rank: the last engine is dead. All later frames go to rank 0."""


class Submit(msgspec.Struct, frozen=True, tag=True):
    """One request's jobs by id, with every image unit that they name."""

    jobs: dict[int, Job]
    units: dict[str, ImageUnit]
    fingerprint: str = ""  # tells the engine which jobs belong to the same request, or to a copy of it
    request_id: str = ""  # for injected faults that name it


class Cancel(msgspec.Struct, frozen=True, tag=True):
    job_ids: list[int]


class Arm(msgspec.Struct, frozen=True, tag=True):
    """Adds an injected fault, or with None removes them all."""

    injection: Injection | None


class SpareCore(msgspec.Struct, frozen=True, tag=True):
    """A standby needs a core for its start, or no longer does. The engine sends this back once it holds."""

    is_spared: bool


class StandingBy(msgspec.Struct, frozen=True, tag=True):
    """A standby has done all that it can before `TakeOver`."""

    has_weights: bool  # and has passed its canary; on a GPU, that needs the running engine's memory


class Ready(msgspec.Struct, frozen=True, tag=True):
    """The engine has passed its canary."""

    baseline: Baseline
    weight_bytes: int
    cache_bytes: int
    description: str
    matrix_kernel: str = ""  # the kernel that runs the model's linear layers
    is_cache_shared: bool = False  # it lies in the kept pages' file, and not in the engine's own memory
    is_exact: bool = False  # its logits have the first engine's bits, whatever the batch


class Fired(msgspec.Struct, frozen=True, tag=True):
    """Sent just before a one-time injected fault fires, so that no later engine is armed with it."""

    injection: Injection


class CannotStart(msgspec.Struct, frozen=True, tag=True):
    message: str


class PlannedStep(msgspec.Struct, frozen=True, array_like=True):
    """The step that begins now. Its jobs are the suspects, and its size sets its deadline."""

    job_ids: list[int]
    flops: float


class Tally(msgspec.Struct, array_like=True):
    """Counts since the last report."""

    preemptions: int = 0
    prefix_queries: int = 0
    prefix_hits: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    adopted_pages: int = 0  # kept by an earlier engine, and found intact
    damaged_pages: int = 0


class Load(msgspec.Struct, frozen=True, array_like=True):
    num_running: int = 0
    num_waiting: int = 0
    cache_usage: float = 0.0  # the share of pages, in the fuller pool, that live jobs hold


class Report(msgspec.Struct, tag=True):
    """One frame a step: what the last one did and what the next one holds. An idle engine sends empty ones.

    Reports are also the heartbeat. The thread that runs the steps sends them, so they stop if it hangs.
    """

    outputs: list[Output] = []
    accepted: list[int] = []  # jobs whose preparation, such as compiling a grammar, is over
    features: dict[str, Array] = {}  # newly encoded image units
    survived: list[Fault] = []  # faults that the engine cured itself
    culprits: list[Fault] = []  # jobs that fail alone, repeatably, on this healthy engine
    failures: dict[int, Problem] = {}  # jobs whose own constraints allow no next token
    tally: Tally = msgspec.field(default_factory=Tally)
    load: Load = Load()
    next_step: PlannedStep | None = None


ToEngine = Start | TakeOver | Submit | Cancel | Arm | SpareCore
# An engine sends a Fault outside a Report just before it exits.
FromEngine = StandingBy | SpareCore | Ready | Report | Fired | Fault | CannotStart
