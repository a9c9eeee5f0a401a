"""A replica on this machine: the launcher forks its engines and their standbys."""

from collections.abc import Callable

from ...contract.messages import Baseline, FromEngine
from ...contract.settings import Settings
from ..processes.child import Child
from ..processes.forkserver import forks
from ..processes.launcher import Launcher
from ..processes.watchdog import Watchdog
from ..trust import Trust
from .base import StandbyNews, StandbyReady, StandbyStarted
from .engine import EngineLimits, LocalEngine
from .kept_files import KeptFiles
from .standby import LocalStandby

_FIRST_START_ALLOWANCE_S = 600.0


def shares_weights(launcher: Launcher) -> bool:
    """On a CPU, a native engine inherits the launcher's copy of the weights, and so reads no file."""
    card = launcher.card
    return card.limits.device == "cpu" and forks(launcher.settings) and not card.delegate


def keeps_standby(launcher: Launcher) -> bool:
    asked = launcher.settings.standby
    return shares_weights(launcher) if asked is None else asked


class LocalHost:
    def __init__(self, launcher: Launcher, settings: Settings, first_slot: int) -> None:
        self._launcher = launcher
        self._settings = settings
        self._first_slot = first_slot
        self._watchdog = Watchdog(settings.hang_timeout)
        self._kept = KeptFiles(settings)
        self._engine: LocalEngine | None = None
        self._standby: LocalStandby | None = None
        self._does_standby_read_paths = False  # and not the files that the gateway holds

    @property
    def keeps_standby(self) -> bool:
        return keeps_standby(self._launcher)

    async def start_engine(self, baseline: Baseline | None, trust: Trust = Trust.NOTHING) -> LocalEngine:
        if trust is not Trust.STANDBY_AND_PAGES:
            await self._kept.clear()
        standby, self._standby = self._standby, None
        engine = await standby.take() if standby else None
        if engine and (trust is Trust.NOTHING or await self._would_read_other_files(engine)):
            await engine.stop()
            engine = None
        if engine is None:
            engine = await self._fork(baseline)
        engine.take_over(self._watchdog)
        self._engine = engine
        return engine

    def start_standby(self, baseline: Baseline, on_news: Callable[[StandbyNews], None]) -> None:
        running = self._engine
        assert running is not None

        def pass_on(news: StandbyNews) -> None:
            if not isinstance(news, StandbyStarted):
                running.return_core()
            on_news(news)

        async def fork() -> LocalEngine:
            await running.spare_core()
            is_delegated = self._launcher.card.delegate is not None
            self._does_standby_read_paths = is_delegated and not await self._launcher.are_files_replaced()
            return await self._fork(baseline, pass_on)

        self._standby = LocalStandby(fork(), pass_on)

    async def close(self) -> None:
        if self._standby:
            await self._standby.close()
        self._kept.close()

    async def _would_read_other_files(self, standby: LocalEngine) -> bool:
        """On a GPU, vLLM reads its weights only when it takes over, which may be days after its fork."""
        reads_paths = self._does_standby_read_paths and not standby.has_weights
        return reads_paths and await self._launcher.are_files_replaced()

    async def _fork(
        self, baseline: Baseline | None, on_standing_by: Callable[[StandbyReady], None] | None = None
    ) -> LocalEngine:
        launcher, settings = self._launcher, self._settings
        check_files = None if baseline and shares_weights(launcher) else launcher.check_files
        if check_files:
            await check_files()
        ranks: list[Child] = []
        try:
            for _ in range(settings.num_ranks):
                ranks.append(await launcher.fork("engine", FromEngine))
        except BaseException:
            for child in ranks:
                child.kill()
                child.channel.close()
            raise
        start_s = launcher.card.start_allowance_s + (0 if baseline else _FIRST_START_ALLOWANCE_S)
        limits = EngineLimits(start_s, settings.hang_timeout)
        return LocalEngine(ranks, self._first_slot, self._kept, baseline, limits, check_files, on_standing_by)
