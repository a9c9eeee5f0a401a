"""The /status document. It never holds prompt text or keys."""

import time
from importlib.metadata import version

from ...supervisor.snapshot import ReplicaSnapshot
from ..monitoring.metrics import total_of
from ..service import Service

_VERSION = version("selfright")


def describe(service: Service) -> dict[str, object]:
    snapshot, metrics, settings = service.supervisor.snapshot(), service.metrics, service.settings
    card = getattr(service, "card", None)
    return {
        "state": service.state,
        "version": _VERSION,
        "model": settings.model_names[0],
        "accepts_images": card and card.accepts_images,
        "embedding_size": card and card.embedding_size,
        "fault_injection": settings.enable_fault_injection,
        "hang_timeout_s": settings.hang_timeout,
        "time": time.time(),
        "started_at": service.started_at,
        "engines": [_engine(replica) for replica in snapshot.replicas],
        "launcher_pid": service.launcher.pid,
        "guard_pids": service.guards.pids,
        "load": {
            "running": snapshot.num_running_jobs,
            "waiting": metrics.count_waiting(snapshot),
            "slots_taken": len(service.admission.holders),
            "slots": service.admission.num_slots,
            "cache_usage": snapshot.cache_usage,
            "cache_tokens": snapshot.capacity and snapshot.capacity.num_tokens,
        },
        "totals": {
            "prompt_tokens": total_of(metrics.prompt_tokens),
            "generation_tokens": total_of(metrics.generation_tokens),
            "finished": total_of(metrics.successes),
            "resumed": snapshot.totals.resumed,
            "recomputed_tokens": snapshot.totals.recomputed_tokens,
            "faults": sum(snapshot.fault_counts.values()),
        },
        "refusals": {code: n for code, counter in metrics.rejections.items() if (n := total_of(counter))},
        "incidents": snapshot.incidents,
        "quarantined": snapshot.quarantined,
    }


def _engine(replica: ReplicaSnapshot) -> dict[str, object]:
    return {
        "state": replica.state,
        "pids": replica.pids,
        "node": replica.node,
        "restarts": replica.num_restarts,
        "num_requests": replica.num_requests,
        "cache_usage": replica.load.cache_usage,
        "device": replica.ready and replica.ready.description,
        "matrix_kernel": replica.ready and replica.ready.matrix_kernel,
        "exact": replica.ready and replica.ready.is_exact,
        "weight_bytes": replica.ready and replica.ready.weight_bytes,
        "cache_bytes": replica.ready and replica.ready.cache_bytes,
        "memory_bytes": replica.memory_bytes,
        "standby": replica.standby and {"state": replica.standby.state, "pids": replica.standby.pids},
    }
