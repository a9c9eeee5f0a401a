"""With `--engine vllm`: which flags go to vLLM, and their form as arguments for vLLM's own parser."""

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any

from ...contract.errors import StartupError
from .flags import FIELDS, flag_of
from .values import read_switch, read_vllm_value, typed
from .vllm_flags import SERVER_FLAGS, VLLM_LISTS, VLLM_SWITCHES, VLLM_VALUES

# vLLM's engine would take these, but they configure work that Selfright does in its place.
REFUSED = {
    r"(data_parallel|dp)_\w+|node_rank|enable_elastic_ep": "use --data-parallel-size, and Ray for several "
    "machines",
    r"enable_fault_tolerance|fault_tolerance_config": "Selfright restarts the engine itself",
    r"enable_return_routed_experts|return_sampling_mask": "replies have no such field",
    r"hf_config_path": "put config.json in the model's folder",
    r"interleave_mm_strings|io_processor_plugin": "the model's chat template makes the prompt",
    r"max_num_queued_tokens": "use --max-queued-requests",
    r"reasoning_config|reasoning_parser_plugin": "see docs/structured-output.md for how thoughts are read",
    r"use_fp64_gumbel|watermark_config|enable_trace_replay": "Selfright's sampler chooses the tokens",
    r"\w+_metrics(_\w+)?|custom_histogram_buckets|collect_detailed_traces": "/metrics has Selfright's own",
}


def is_for_vllm(name: str) -> bool:
    """A name may have a path after it, as in `compilation_config.mode`."""
    head = name.partition(".")[0]
    return head not in FIELDS and head not in SERVER_FLAGS


def arguments_for(name: str, values: Mapping[str, Any], origin: str) -> list[str]:
    """`values` has the flag's whole value under `name`, or else its members under dotted names."""
    _refuse_if_replaced(name)
    if name not in values:
        return [f"{flag_of(dotted)}={_member_text(dotted, value)}" for dotted, value in values.items()]
    flag, value = flag_of(name), values[name]
    if name in VLLM_SWITCHES:
        value = read_vllm_value(name, value, origin)
    elif name not in VLLM_VALUES and str(value).lower() in ("true", "false"):
        value = read_switch(value)
    elif isinstance(value, str) and value.startswith("["):
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    elif isinstance(value, str) and name in VLLM_LISTS:
        value = value.split(",")
    if isinstance(value, bool):
        return [flag if value else flag_of(f"no_{name}")]
    return [flag, *map(_text, value)] if isinstance(value, list) else [f"{flag}={_text(value)}"]


def check_raw_arguments(arguments: tuple[str, ...]) -> None:
    """--engine-args must not set behind the guards' back what they also need to know."""
    for argument in arguments:
        if match := re.match(r"--(?:no[-_])?([\w-]+)", argument):
            name = match[1].replace("-", "_")
            _refuse_if_replaced(name)
            if not is_for_vllm(name):
                raise StartupError(f"Selfright reads {flag_of(name)} itself; give it outside --engine-args.")


def _refuse_if_replaced(name: str) -> None:
    for pattern, way_out in REFUSED.items():
        if is_for_vllm(name) and re.fullmatch(pattern, name):
            raise StartupError(f"{flag_of(name)} is not supported: {way_out}.")


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(typed(value))


def _member_text(dotted: str, value: Any) -> str:
    return ",".join(value) if dotted.endswith("+") and isinstance(value, list) else _text(value)
