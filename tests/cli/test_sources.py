"""Flags, variables and the config file, alone and together."""

import pytest

from selfright.cli.main import parser_for
from selfright.cli.settings.flags import FIELDS
from selfright.cli.settings.sources import read_settings
from selfright.contract.errors import StartupError
from selfright.contract.settings import Settings

CONFIG = """\
# As for vLLM.
model: org/model
served-model-name: [one, two]
api-key: 0123
max_model_len: 8K
enable-prefix-caching: no
revision:
speculative-model: [ngram]
chat-template: café.jinja
limit-mm-per-prompt:
  image: 2
swap-space: 4
"""


@pytest.fixture
def read(tmp_path):
    def read(*arguments, file=None, **environment):
        if file is not None:
            (tmp_path / "config.yaml").write_bytes(file.encode() if isinstance(file, str) else file)
            arguments = ("--config", str(tmp_path / "config.yaml"), *arguments)
        return read_settings(vars(parser_for("serve").read(arguments)), environment)

    return read


@pytest.mark.parametrize(
    "content",
    [CONFIG, CONFIG.replace("\n", "\r\n"), CONFIG.encode("utf-8-sig"), CONFIG.encode("utf-16")],
    ids=["plain", "crlf", "bom", "utf-16"],
)
def test_a_config_file(read, content):
    settings, notices = read(file=content)
    assert settings == Settings(
        model="org/model",
        served_model_name=("one", "two"),
        api_key=("0123",),
        max_model_len=8192,
        enable_prefix_caching=False,
        speculative_model="[ngram]",
        chat_template="café.jinja",
        limit_mm_per_prompt={"image": 2},
    )
    assert notices == ["--swap-space is vLLM's and has no effect here"]


def test_vllm_forms_in_the_file_and_in_variables(read):
    file = """\
max-model-len: auto
max-logprobs: -1
language-model-only: true
hf-token: true
default-chat-template-kwargs:
  enable_thinking: no
default-chat-template-kwargs.style.tone: Dry
enable-lora: no
"""
    variables = {
        "SELFRIGHT_MAX_MODEL_LEN": "-1",
        "SELFRIGHT_MAX_LOGPROBS": "-1",
        "SELFRIGHT_LANGUAGE_MODEL_ONLY": "1",
        "SELFRIGHT_DEFAULT_CHAT_TEMPLATE_KWARGS": "enable_thinking=False, style.tone=Dry",
        "SELFRIGHT_ENABLE_LORA": "0",
    }
    expected = Settings(
        max_model_len=-1,
        max_logprobs=-1,
        language_model_only=True,
        default_chat_template_kwargs={"enable_thinking": False, "style": {"tone": "Dry"}},
    )
    notices = ["--enable-lora is vLLM's and has no effect here"]
    assert read(file=file) == read(**variables) == (expected, notices)


def test_a_flag_beats_a_variable_which_beats_the_file(read):
    file = "port: 1\nseed: 1\nmax-num-seqs: 1\nenforce-eager: true\nmodel: a/file\n"
    variables = {"SELFRIGHT_PORT": "2", "SELFRIGHT_SEED": "2", "SELFRIGHT_MAX_NUM_SEQS": ""}
    settings, _ = read("a/flag", "--port", "3", "--no-enforce-eager", file=file, **variables)
    assert settings == Settings(model="a/flag", port=3, seed=2, max_num_seqs=1)


def test_a_flag_beats_the_speculative_config_beside_it(read):
    config = '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 6}'
    settings, _ = read("--num-speculative-tokens", "2", "--speculative-config", config)
    assert settings == Settings(
        speculative_model="[ngram]", num_speculative_tokens=2, ngram_prompt_lookup_max=6
    )


@pytest.mark.parametrize("name", FIELDS)
def test_every_setting_has_a_variable_and_a_line(read, name):
    def outcome(**source):
        try:
            return getattr(read(**source)[0], name)
        except StartupError as error:
            return str(error).partition(" is ")[2]

    text = "0" if FIELDS[name].default in (True, 1) else "1"
    if name == "reasoning_parser":
        text = "deepseek_r1"  # a name that is not known leaves the default, with a notice
    from_variable = outcome(**{f"SELFRIGHT_{name.upper()}": text})
    assert from_variable == outcome(file=f"{name.replace('_', '-')}: {text}") != FIELDS[name].default


def test_the_file_may_be_named_by_a_variable(read, tmp_path):
    (tmp_path / "other.yaml").write_text("port: 9")
    assert read(SELFRIGHT_CONFIG=str(tmp_path / "other.yaml")) == (Settings(port=9), [])
    with pytest.raises(StartupError, match="cannot be read"):
        read(SELFRIGHT_CONFIG=str(tmp_path / "missing.yaml"))


def test_vllm_api_key_still_locks_the_server(read):
    assert read(VLLM_API_KEY="old")[0].api_key == ("old",)
    assert read(VLLM_API_KEY="old", SELFRIGHT_API_KEY="new")[0].api_key == ("new",)


def test_a_model_cannot_become_a_key(read):
    with pytest.raises(StartupError, match="give MODEL before it"):
        read("--api-key", "secret", "org/model", SELFRIGHT_MODEL="org/other")
    assert read("--api-key", "one", "two", SELFRIGHT_MODEL="org/other")[0].api_key == ("one", "two")


def test_the_variables_of_a_kubernetes_service_are_not_settings(read):
    links = {
        "SELFRIGHT_PORT": "tcp://10.0.0.1:8000",
        "SELFRIGHT_PORT_8000_TCP_ADDR": "10.0.0.1",
        "SELFRIGHT_SERVICE_HOST": "10.0.0.1",
    }
    assert read(**links) == (Settings(), [])


def test_what_has_no_effect_gets_a_notice(read):
    assert read(SELFRIGHT_APIKEY="secret")[1] == [
        "SELFRIGHT_APIKEY is no setting; did you mean SELFRIGHT_API_KEY?"
    ]
    [notice] = read(file="")[1]
    assert notice.endswith("config.yaml sets nothing")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("apikey: secret", "did you mean api-key"),
        ("api-key=secret: 1", "did you mean api-key"),
        ("api-key:secret", "must hold lines such as"),
        ("api-key: #secret", "is empty; put the key in quotes"),
        ("api-key: !secret", "is empty; put the key in quotes"),
        ("api-key: *secret", "at line 1: found undefined alias"),
        ('port: 1\napi-key: "secret', "at line 2"),
        ("max-model-len: 1\nmax_model_len: 2", "at line 2: this name was set before"),
        ("limit-mm-per-prompt:\n\timage: 1", "at line 2.*indent with spaces"),
        ("port:\N{NO-BREAK SPACE}1\nseed: 2", "no-break spaces"),
        ("```yaml\nport: 1\n```", "remove the ``` lines"),
        ("model: café".encode("latin-1"), "save it as UTF-8"),
        ("port: [1, 2]", r"port in .*config\.yaml is .*expected a whole number"),
    ],
)
def test_a_bad_file_gets_its_reason_and_a_key_is_not_quoted(read, content, message, tmp_path):
    with pytest.raises(StartupError, match=message) as raised:
        read(file=content)
    assert "secret" not in str(raised.value).replace(str(tmp_path), "")
