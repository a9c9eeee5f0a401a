"""Settings from their sources. A flag beats a SELFRIGHT_* variable, which beats the --config file."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import yaml

from ..contract.errors import StartupError
from ..contract.settings import Settings
from .flags import FIELDS, flag_of, suggestion
from .values import convert, unfold_speculative_config
from .vllm_flags import VLLM_SWITCHES, VLLM_VALUES, notice_for

_PREFIX = "SELFRIGHT_"
_NAMES = (*FIELDS, "speculative_config", *VLLM_SWITCHES, *VLLM_VALUES)
# Kubernetes makes such variables for every Service whose name begins with ours.
_SERVICE_LINK = re.compile(r"\w*(_SERVICE_(HOST|PORT\w*)|_PORT_\d+_(TCP|UDP)\w*)=.*|\w*_PORT=(tcp|udp)://.*")


class Given(NamedTuple):
    value: Any
    origin: str  # for messages


def read_settings(flags: Mapping[str, Any], environment: Mapping[str, str]) -> tuple[Settings, list[str]]:
    """The settings, and notices for whoever gave them."""
    notices: list[str] = []
    config = flags.get("config") or environment.get(f"{_PREFIX}CONFIG")
    layers = [
        _from_file(Path(config)) if config else {},
        _from_environment(environment, notices),
        _from_flags(flags),
    ]
    values = {}
    for layer in layers:
        if folded := layer.pop("speculative_config", None):
            unfolded = unfold_speculative_config(folded.value, folded.origin)
            layer.update({name: Given(value, folded.origin) for name, value in unfolded.items()} | layer)
        for name, (value, origin) in layer.items():
            if name in FIELDS:
                values[name] = convert(FIELDS[name], value, origin)
            else:
                notices.append(notice_for(name, value))
    if "model" not in values:
        _refuse_swallowed_model(flags)
    return msgspec.convert(values, Settings), notices


def _from_flags(flags: Mapping[str, Any]) -> dict[str, Given]:
    layer = {name: Given(value, flag_of(name)) for name, value in flags.items() if name in _NAMES}
    if model := flags.get("model_argument"):
        if flags.get("model", model) != model:
            raise StartupError("The model is given twice, as MODEL and as --model; give it once.")
        layer["model"] = Given(model, "MODEL")
    return layer


def _from_environment(environment: Mapping[str, str], notices: list[str]) -> dict[str, Given]:
    layer = {}
    if key := environment.get("VLLM_API_KEY"):  # ignoring it would leave a moved server open
        layer["api_key"] = Given([key], "VLLM_API_KEY")
    for variable, value in environment.items():
        name = variable.removeprefix(_PREFIX).lower()
        if (
            not variable.startswith(_PREFIX)
            or name == "config"
            or _SERVICE_LINK.fullmatch(f"{variable}={value}")
        ):
            continue
        if name not in _NAMES:
            known = [_PREFIX + each.upper() for each in FIELDS]
            notices.append(f"{variable} is no setting; {suggestion(variable, known)}")
        elif value:
            layer[name] = Given(value, variable)
    return layer


def _from_file(path: Path) -> dict[str, Given]:
    try:
        # Every scalar stays text, as on a command line: YAML would make 0123 a number and `no` false.
        document = yaml.load(path.expanduser().read_bytes(), yaml.BaseLoader) or {}
    except OSError as error:
        raise StartupError(f"--config {path} cannot be read ({error.strerror}); check the path.") from None
    except yaml.YAMLError as error:
        # Not YAML's own message, which quotes the line, and so perhaps a key.
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", "save it as UTF-8")
        where = f" at line {mark.line + 1}" if mark else ""
        raise StartupError(f"{path} is not valid YAML{where}: {problem}.") from None
    if not isinstance(document, dict):
        raise StartupError(f"{path} must hold lines such as `max-model-len: 8192`.")
    layer = {}
    for key, value in document.items():
        name = key.lstrip("-").replace("-", "_")
        if name not in _NAMES:
            known = [each.replace("_", "-") for each in FIELDS]
            raise StartupError(f"{path} sets {key!r}, which is no setting; {suggestion(key, known)}")
        if value not in ("", "null", "~"):
            layer[name] = Given(value, f"{key} in {path}")
    return layer


def _refuse_swallowed_model(flags: Mapping[str, Any]) -> None:
    """In `--api-key KEY owner/model`, the model would become a second key."""
    for name, values in flags.items():
        if isinstance(values, list) and len(values) > 1 and ("/" in values[-1] or Path(values[-1]).is_dir()):
            raise StartupError(
                f"{flag_of(name)} takes several values, so give MODEL before it, or use --model."
            )
