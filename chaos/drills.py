"""A drill: one crash under a lone stream with a long prompt, so that its cost can be measured alone."""

from typing import Any

from ..contract.faults import FaultKind
from .client import Client
from .history import Drill, History, total
from .server import RunAborted, ServerUnderTest

_PAGE_SIZE_SERIES = "vllm:cache_config_info/"  # its first label is the tokens in a page


class Drills:
    def __init__(
        self, server: ServerUnderTest, history: History, client: Client, *, keeps_pages: bool
    ) -> None:
        """`keeps_pages` says that the server keeps each page at once, and not in a copy that may lag."""
        self._server = server
        self._history = history
        self._client = client
        self._keeps_pages = keeps_pages

    async def run(self, case: int, kind: FaultKind, lane: int, status: dict[str, Any]) -> Drill:
        """The server must be idle, with its standbys ready, as `status` shows it."""
        server, history = self._server, self._history
        at, before = server.now(), await server.metrics()
        code, body = await server.ask("POST", "/admin/faults", {"kind": kind, "phase": "decode"})
        if code != 200:
            raise RunAborted(f"/admin/faults said {code}: {body}")
        attempt = len(history.attempts)
        await self._client.send(case, "load", "stream", lane, cache_salt=f"drill {len(history.drills)}")
        await server.ask("DELETE", "/admin/faults")
        after, engines = await server.metrics(), (await server.status())["engines"]

        def grown(series: str) -> int:
            return round(total(after, series) - total(before, series))

        pairs = list(zip(status["engines"], engines, strict=True))
        old, new = next(((old, new) for old, new in pairs if old["restarts"] != new["restarts"]), pairs[0])
        drill = Drill(
            at=at,
            kind=kind,
            attempt=attempt,
            num_faults=grown("selfright_engine_faults_total"),
            num_recomputed=grown("selfright_recomputed_tokens_total"),
            num_damaged_pages=grown("selfright_damaged_pages_total"),
            page_tokens=_page_tokens(before) if self._must_find_pages(old, len(pairs)) else 0,
            standby_pids=old["standby"]["pids"] if old["standby"] else [],
            next_pids=new["pids"],
        )
        history.drills.append(drill)
        return drill

    def _must_find_pages(self, engine: dict[str, Any], num_replicas: int) -> bool:
        """Without a standby, the stream goes to another replica if there is one."""
        stays = num_replicas == 1 or engine["standby"] is not None
        return self._keeps_pages and engine["device"].startswith("cpu") and stays


def _page_tokens(metrics: dict[str, float]) -> int:
    return next(int(series.split("/")[1]) for series in metrics if series.startswith(_PAGE_SIZE_SERIES))
