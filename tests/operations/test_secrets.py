"""Children inherit no variable that holds a key, and every other one."""

import pytest

from selfright.contract.settings import Settings
from selfright.supervisor.processes.secrets import child_environment


@pytest.mark.parametrize(
    ("key", "name", "value", "is_inherited"),
    [
        ("sk-0123456789abcdef", "AUTH", "Bearer sk-0123456789abcdef", False),
        ("sk-0123456789abcdef", "SERVE_ARGS", "--api-key sk-0123456789abcdef --port 80", False),
        ("token-abc123", "KEY", "token-abc123", False),
        ("1", "VLLM_API_KEY", "1", False),
        ("1", "CUDA_VISIBLE_DEVICES", "1", True),
        ("selfright", "PYTHONPATH", "/opt/selfright", True),
    ],
)
def test_a_variable_is_dropped_only_if_it_holds_a_key(monkeypatch, key, name, value, is_inherited):
    monkeypatch.setenv(name, value)
    assert (name in child_environment(Settings(api_key=(key,)))) == is_inherited
