"""Every scenario, by name, in the order of a full run."""

from . import caching, gateway, machine, recovery, throughput

SCENARIOS = {
    scenario.name: scenario
    for scenario in (
        *throughput.SCENARIOS,
        *caching.SCENARIOS,
        *gateway.SCENARIOS,
        *recovery.SCENARIOS,
        *machine.SCENARIOS,
    )
}
