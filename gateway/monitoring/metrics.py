"""Prometheus metrics. Load and latency have vLLM's names, which autoscalers and dashboards already read."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ...contract.errors import Code
from ...supervisor.snapshot import Snapshot
from ...supervisor.supervisor import Supervisor
from ..requests.admission import Admission

# These have vLLM's edges too: a quantile over a fleet of both servers is wrong if they differ.
_LONG_WAITS_S = (0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_FIRST_TOKEN_S = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, *_LONG_WAITS_S, 160, 640, 2560)
_INTER_TOKEN_S = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, *_LONG_WAITS_S)
_REQUEST_S = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))


def total_of(counter: Counter) -> int:
    return int(sum(sample.value for family in counter.collect() for sample in family.samples))


class Metrics:
    """What the supervisor counts already is read from it at each scrape."""

    def __init__(self, model_name: str, supervisor: Supervisor, admission: Admission) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        self._model_name = model_name
        self._supervisor = supervisor
        self._admission = admission

        def counter(name: str, about: str) -> Counter:
            return Counter(name, about, ["model_name"], registry=registry).labels(model_name)

        def histogram(name: str, about: str, edges: tuple[float, ...]) -> Histogram:
            return Histogram(name, about, ["model_name"], registry=registry, buckets=edges).labels(model_name)

        def seconds(name: str, about: str, edges: tuple[float, ...]) -> Histogram:
            return histogram(f"{name}_seconds", about, edges)

        self.prompt_tokens = counter("vllm:prompt_tokens", "Prompt tokens of requests that got an answer.")
        self.generation_tokens = counter("vllm:generation_tokens", "Tokens given to callers.")
        self.first_token = seconds("vllm:time_to_first_token", "Arrival to first token.", _FIRST_TOKEN_S)
        self.inter_token = seconds("vllm:inter_token_latency", "Between a choice's outputs.", _INTER_TOKEN_S)
        self.latency = seconds("vllm:e2e_request_latency", "Arrival to last token.", _REQUEST_S)
        self.queue_time = seconds("vllm:request_queue_time", "Checked to first step.", _REQUEST_S)
        self.prefill_time = seconds("vllm:request_prefill_time", "First step to first token.", _REQUEST_S)
        self.decode_time = seconds("vllm:request_decode_time", "First token to last token.", _REQUEST_S)
        about = "A request's decode time for each token after the first."
        self.time_per_token = seconds("vllm:request_time_per_output_token", about, _INTER_TOKEN_S)
        self.prompt_length = histogram("vllm:request_prompt_tokens", "Tokens in a prompt.", _TOKENS)
        self.reply_length = histogram("vllm:request_generation_tokens", "Tokens in a reply.", _TOKENS)
        labels = ["model_name", "finished_reason"]
        self.successes = Counter("vllm:request_success", "Choices that finished.", labels, registry=registry)
        self._by_reason = {reason: self.successes.labels(model_name, reason) for reason in ("stop", "length")}
        rejections = Counter(
            "selfright_guard_rejections", "Requests that got an error.", ["code"], registry=registry
        )
        self.rejections = {code: rejections.labels(code) for code in Code}
        about = "Connections that the server closed for waiting too long, or for lack of descriptors."
        dropped = Counter("selfright_connections_dropped", about, ["reason"], registry=registry)
        reasons = ("silent", "idle", "displaced", "full")
        self.dropped_connections = {reason: dropped.labels(reason) for reason in reasons}
        ProcessCollector(registry=registry)
        registry.register(self)

    def count_waiting(self, snapshot: Snapshot) -> int:
        """Choices that no engine is running, and requests that are being checked.

        Counted from the journal, since an engine in a long step has not yet seen what arrived meanwhile.
        """
        num_unchecked = max(0, len(self._admission.holders) - snapshot.num_requests)
        return num_unchecked + max(0, snapshot.num_unfinished_jobs - snapshot.num_running_jobs)

    def note_finish(self, finish_reason: str) -> None:
        self._by_reason["length" if finish_reason == "length" else "stop"].inc()

    def collect(self) -> Iterator[Metric]:
        snapshot = self._supervisor.snapshot()
        yield from self._load(snapshot)
        yield from self._cache_size(snapshot)
        yield from self._engines(snapshot)
        yield from self._standbys(snapshot)
        yield from self._recovery(snapshot)

    def _load(self, snapshot: Snapshot) -> Iterator[Metric]:
        tally, cache_usage = snapshot.totals.engine, snapshot.cache_usage
        num_running, num_waiting = snapshot.num_running_jobs, self.count_waiting(snapshot)
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        for kind, name, about, value in (
            (gauge, "num_requests_running", "Choices that an engine is running.", num_running),
            (gauge, "num_requests_waiting", "Choices that wait for their turn.", num_waiting),
            (gauge, "kv_cache_usage_perc", "The share of the cache in use, from 0 to 1.", cache_usage),
            (counter, "num_preemptions", "Choices that gave up their pages to others.", tally.preemptions),
            (counter, "prefix_cache_queries", "Prompt tokens looked up in the cache.", tally.prefix_queries),
            (counter, "prefix_cache_hits", "Prompt tokens found in the cache.", tally.prefix_hits),
            (counter, "spec_decode_num_draft_tokens", "Tokens guessed.", tally.draft_tokens),
            (counter, "spec_decode_num_accepted_tokens", "Tokens guessed right.", tally.accepted_tokens),
        ):
            family = kind(f"vllm:{name}", about, labels=["model_name"])
            family.add_metric([self._model_name], value)
            yield family
        usage = len(self._admission.holders) / max(1, self._admission.num_slots)
        yield gauge("selfright_queue_usage_ratio", "The share of request slots that are taken.", usage)
        held, limit = self._admission.num_bytes, self._admission.max_bytes
        yield gauge("selfright_gateway_memory_bytes", "What the requests in the gateway hold.", held)
        yield gauge("selfright_gateway_memory_limit_bytes", "What they may hold in all.", limit)

    def _cache_size(self, snapshot: Snapshot) -> Iterator[Metric]:
        """Inference gateways turn the cache's usage into free tokens with these two labels."""
        labels = ["block_size", "num_gpu_blocks"]
        family = GaugeMetricFamily("vllm:cache_config_info", "The size of an engine's cache.", labels=labels)
        if capacity := snapshot.capacity:
            family.add_metric([str(capacity.page_size), str(capacity.num_pages)], 1)
        yield family

    def _engines(self, snapshot: Snapshot) -> Iterator[Metric]:
        labels = ["engine"]
        up = GaugeMetricFamily("selfright_engine_up", "Whether the engine is ready.", labels=labels)
        restarts = CounterMetricFamily("selfright_engine_restarts", "Engines replaced.", labels=labels)
        running = GaugeMetricFamily("selfright_engine_running", "Choices that it is running.", labels=labels)
        memory = GaugeMetricFamily("selfright_engine_memory_bytes", "Its private host memory.", labels=labels)
        for index, replica in enumerate(snapshot.replicas):
            up.add_metric([str(index)], replica.ready is not None)
            restarts.add_metric([str(index)], replica.num_restarts)
            running.add_metric([str(index)], replica.load.num_running)
            memory.add_metric([str(index)], replica.memory_bytes)
        yield from (up, restarts, running, memory)

    def _standbys(self, snapshot: Snapshot) -> Iterator[Metric]:
        labels = ["engine"]
        up = GaugeMetricFamily("selfright_standby_up", "Whether a standby is ready.", labels=labels)
        lost = CounterMetricFamily("selfright_standbys_lost", "Standbys that died unused.", labels=labels)
        for index, replica in enumerate(snapshot.replicas):
            up.add_metric([str(index)], bool(replica.standby and replica.standby.is_ready))
            lost.add_metric([str(index)], replica.standby.num_lost if replica.standby else 0)
        yield from (up, lost)

    def _recovery(self, snapshot: Snapshot) -> Iterator[Metric]:
        faults = CounterMetricFamily("selfright_engine_faults", "Faults, cured or not.", labels=["kind"])
        for kind, count in snapshot.fault_counts.items():
            faults.add_metric([kind], count)
        totals = snapshot.totals
        yield faults
        yield CounterMetricFamily(
            "selfright_requests_resumed", "Requests replayed after a fault.", totals.resumed
        )
        yield CounterMetricFamily(
            "selfright_recomputed_tokens", "Tokens that an engine computed again.", totals.recomputed_tokens
        )
        yield CounterMetricFamily(
            "selfright_adopted_pages", "Kept pages that were found intact.", totals.engine.adopted_pages
        )
        yield CounterMetricFamily(
            "selfright_damaged_pages", "Kept pages that failed their checksum.", totals.engine.damaged_pages
        )
        yield CounterMetricFamily(
            "selfright_requests_quarantined", "Requests quarantined as poison.", totals.quarantined
        )
