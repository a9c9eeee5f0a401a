"""Every scenario, by name, in the order of a full run."""

from . import caching, gateway, machine, memory, peers, precision, recovery, takeover, throughput, vllm

SCENARIOS = {
    scenario.name: scenario
    for scenario in (
        *peers.SCENARIOS,
        *precision.SCENARIOS,
        *throughput.SCENARIOS,
        *caching.SCENARIOS,
        *gateway.SCENARIOS,
        *memory.SCENARIOS,
        *takeover.SCENARIOS,
        *recovery.SCENARIOS,
        *vllm.SCENARIOS,
        *machine.SCENARIOS,
    )
}
