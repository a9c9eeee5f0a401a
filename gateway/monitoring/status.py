"""The /status document. It never holds prompt text or keys."""

import time
from importlib.metadata import version

from ..service import Service
from .metrics import total_of

_VERSION = version("selfright")


def describe(service: Service) -> dict[str, object]:
    supervisor, metrics, settings = service.supervisor, service.metrics, service.settings
    card = getattr(service, "card", None)
    return {
        "state": service.state,
        "version": _VERSION,
        "model": settings.model_names[0],
        "accepts_images": card and card.accepts_images,
        "fault_injection": settings.enable_fault_injection,
        "hang_timeout_s": settings.hang_timeout,
        "time": time.time(),
        "started_at": service.started_at,
        "engines": [_engine(service, index) for index in range(len(supervisor.seats))],
        "launcher_pid": service.launcher.pid,
        "guard_pids": service.guards.pids,
        "load": {
            "running": metrics.num_running,
            "waiting": metrics.num_waiting,
            "slots_taken": len(service.admission.holders),
            "slots": service.admission.num_slots,
            "cache_usage": metrics.cache_usage,
            "cache_tokens": supervisor.baseline and supervisor.baseline.capacity.num_tokens,
        },
        "totals": {
            "prompt_tokens": total_of(metrics.prompt_tokens),
            "generation_tokens": total_of(metrics.generation_tokens),
            "finished": total_of(metrics.successes),
            "resumed": supervisor.totals.resumed,
            "faults": supervisor.incidents.counts.total(),
        },
        "refusals": {code: n for code, counter in metrics.rejections.items() if (n := total_of(counter))},
        "incidents": list(supervisor.incidents.recent),
        "quarantined": supervisor.quarantine.entries,
    }


def _engine(service: Service, index: int) -> dict[str, object]:
    seat, replica = service.supervisor.seats[index], service.supervisor.policy.replicas[index]
    return {
        "state": replica.state,
        "pids": seat.engine.pids if seat.engine else [],
        "node": seat.engine and seat.engine.node,
        "restarts": seat.num_restarts,
        "num_requests": len(replica.loads),
        "cache_usage": seat.load.cache_usage,
        "device": seat.ready and seat.ready.description,
        "matrix_kernel": seat.ready and seat.ready.matrix_kernel,
        "weight_bytes": seat.ready and seat.ready.weight_bytes,
        "cache_bytes": seat.ready and seat.ready.cache_bytes,
    }
