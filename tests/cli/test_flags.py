"""The command line: vLLM's lines, mistakes, and --help."""

import re
import shlex
import subprocess
import sys
from importlib.metadata import version

import msgspec
import pytest

from selfright.cli.main import main, parser_for
from selfright.cli.settings.flags import FIELDS, flag_of
from selfright.cli.settings.sources import read_settings
from selfright.contract.errors import StartupError
from selfright.contract.settings import Settings


def read(line):
    return read_settings(vars(parser_for("serve").read(shlex.split(line))), {})


@pytest.mark.parametrize(
    ("line", "expected", "ignored"),
    [
        (
            "org/model --enforce-eager --max-num-seqs 32 --tensor-parallel-size 8",
            {"enforce_eager": True, "max_num_seqs": 32, "tensor_parallel_size": 8},
            [],
        ),
        (
            "--port=5020 --model=org/model --seed 1234 --tensor-parallel-size=4 --max-model-len=8192 "
            "--max-num-batched-tokens=8192 --max-log-len=100 --limit_mm_per_prompt 'image=1' --enforce-eager "
            "--max-num-seqs 8 --gpu-memory-utilization 0.99 --served-model-name one two",
            {
                "port": 5020,
                "seed": 1234,
                "tensor_parallel_size": 4,
                "max_model_len": 8192,
                "max_num_batched_tokens": 8192,
                "limit_mm_per_prompt": {"image": 1},
                "enforce_eager": True,
                "max_num_seqs": 8,
                "gpu_memory_utilization": 0.99,
                "served_model_name": ("one", "two"),
            },
            ["--max-log-len"],
        ),
        (
            "org/model --dtype auto --tensor_parallel_size 8 --max-num-seqs 32 --enforce-eager "
            "--gpu_memory_utilization 0.95 --max_model_len 8192 --max_seq_len_to_capture 8192 "
            '--speculative_model "[ngram]" --num_speculative_tokens 5 --ngram_prompt_lookup_max 4 '
            "--use_v2_block_manager",
            {
                "tensor_parallel_size": 8,
                "max_num_seqs": 32,
                "enforce_eager": True,
                "gpu_memory_utilization": 0.95,
                "max_model_len": 8192,
                "speculative_model": "[ngram]",
            },
            ["--max-seq-len-to-capture", "--use-v2-block-manager"],
        ),
        (
            "org/model --tensor_parallel_size 8 --enforce-eager --max_model_len 8192 "
            "--speculative_model org/small --num_speculative_tokens 5 --use_v2_block_manager "
            "--speculative_draft_tensor_parallel_size 1",
            {
                "tensor_parallel_size": 8,
                "enforce_eager": True,
                "max_model_len": 8192,
                "speculative_model": "org/small",
            },
            ["--use-v2-block-manager", "--speculative-draft-tensor-parallel-size"],
        ),
        (
            "--swap-space 4 org/model -tp 2 -dp=3 -pp 1 -O3 --no-enable_prefix_caching --kv-cache-dtype auto",
            {"tensor_parallel_size": 2, "data_parallel_size": 3, "enable_prefix_caching": False},
            ["--swap-space", "--pipeline-parallel-size", "--optimization-level", "--kv-cache-dtype"],
        ),
        (
            "--limit-mm-per-prompt.image 2 org/model --limit_mm_per_prompt.video=0 "
            "--speculative-config.method ngram --speculative-config.prompt_lookup_max 7",
            {
                "limit_mm_per_prompt": {"image": 2, "video": 0},
                "speculative_model": "[ngram]",
                "ngram_prompt_lookup_max": 7,
            },
            [],
        ),
        (
            "org/model --max-model-len auto --language-model-only --hf-token hf_abc --max-logprobs -1 "
            """--default-chat-template-kwargs '{"enable_thinking": false}' --reasoning-parser qwen3 """
            "-cc.cudagraph_mode=PIECEWISE -cc.pass_config.fuse_norm_quant true -ac.backend FLASH_ATTN -ep",
            {
                "max_model_len": -1,
                "language_model_only": True,
                "hf_token": "hf_abc",
                "max_logprobs": -1,
                "default_chat_template_kwargs": {"enable_thinking": False},
                "reasoning_parser": "qwen3",
            },
            ["--enable-expert-parallel", "--compilation-config", "--attention-config"],
        ),
        (
            "org/model --max-model-len -1 --hf-token -sc.method=ngram -O.level=3 "
            "--limit-mm-per-prompt.image.count 3 --limit-mm-per-prompt.image.width 512 "
            """--mm-processor-kwargs '{"a": "no"}' --mm-processor-kwargs.size.longest_edge 512 """
            "--default-chat-template-kwargs.persona 'Ada, a=b' --default-chat-template-kwargs.tags+ A,B "
            "--default-chat-template-kwargs.tags+ C --structured-outputs-config.backend xgrammar",
            {
                "max_model_len": -1,
                "speculative_model": "[ngram]",
                "limit_mm_per_prompt": {"image": 3},
                "mm_processor_kwargs": {"a": "no", "size": {"longest_edge": 512}},
                "default_chat_template_kwargs": {"persona": "Ada, a=b", "tags": ["A", "B", "C"]},
            },
            ["--compilation-config", "--structured-outputs-config"],
        ),
        ("org/model --reasoning-parser unheard_of", {}, ["--reasoning-parser"]),
        ("org/model --reasoning-parser ''", {}, ["--reasoning-parser"]),
        ("org/model --tool-call-parser hunyuan_a13b", {}, ["--tool-call-parser"]),
        (
            """org/model --structured-outputs-config '{"reasoning_parser": "granite"}'""",
            {"reasoning_parser": "granite"},
            [],
        ),
        (
            "org/model --structured-outputs-config reasoning_parser=ernie45,backend=auto",
            {},
            ["--reasoning-parser", "--structured-outputs-config"],
        ),
        ("org/model --no-enable-log-requests", {"disable_log_requests": True}, []),
        ("org/model --disable-uvicorn-access-log", {"disable_log_requests": True}, []),
        ("org/model --uvicorn-log-level warning --no-disable-log-requests", {}, []),
        ("org/model --uvicorn-log-level info --no-enable-lora", {}, ["--uvicorn-log-level", "--enable-lora"]),
        ("org/model --worker-use-ray", {"distributed_executor_backend": "ray"}, []),
    ],
)
def test_vllm_lines(line, expected, ignored):
    settings, notices = read(line)
    assert settings == msgspec.structs.replace(Settings(model="org/model"), **expected)
    assert [notice.split()[0] for notice in notices] == ignored


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-q awq", "--quantization is not supported: serve the unquantised model"),
        ("--enable-lora", "--enable-lora is not supported: merge"),
        ("--load-format dummy", "--load-format is not supported"),
        ("--ssl-cert-reqs 2", "--ssl-cert-reqs is not supported"),
        ("--num-gpu-blocks-override 0", "--num-gpu-blocks-override is .0.: expected a whole number >= 1"),
        ("--tool-call-parser unheard_of", "choose from deepseek_v3.*hermes"),
        ("--guided-decoding-backend xgrammar:disable-any-whitespace", "send such options"),
        ("--structured-outputs-config.disable_any_whitespace true", "'disable_any_whitespace' in --struc"),
        ("--hf-overrides.rope_scaling.factor 4", "--hf-overrides is not supported"),
        ("--no-enable-mm-embeds", "--no-enable-mm-embeds is not supported"),
        ("--port.number 1", "--port is no JSON object"),
        ("-cc.a 1 -cc.a.b 2", "'a' has a value, and so cannot have members"),
        ("--hf-token org/model", "give MODEL before it"),
        ("a/b --model c/d", "given twice"),
        ("''", "MODEL is '': a name must not be empty"),
        ("--enforce-eager false", "A switch takes no value"),
        ("--served-model-name one org/model", "give MODEL before it"),
        ("--api-key secret gpt2", "give MODEL before it"),
    ],
)
def test_a_line_that_would_serve_something_else_is_refused(line, message):
    with pytest.raises(StartupError, match=message):
        read(line)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve --max-modle-len 5", "there is no flag --max-modle-len; did you mean --max-model-len?"),
        ("serve --apikey=secret", "did you mean --api-key?"),
        ("serve --api_kye secret", "did you mean --api-key?"),
        ("serve org/model secret", "belong to no flag"),
        ("serve org/model --api-key one -secret", "belong to no flag"),
        ("serve --hf-tokn=secret", "did you mean --hf-token?"),
        ("serve --limit-mm-per-promt.image 2", "did you mean --limit-mm-per-prompt?"),
        ("serve --limit-mm-per-prompt.image --port 1", "--limit-mm-per-prompt.image needs a value"),
        ("serve --zzz", "--help lists what there is"),
    ],
)
def test_a_mistake_gets_one_line_which_quotes_no_key(line, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    [said] = capsys.readouterr().err.splitlines()
    assert message in said
    assert "secret" not in said


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--prot", "--port"),
        ("--tp", "-tp"),
        ("--max-model-length", "--max-model-len"),
        ("--gpu-memory-utilisation", "--gpu-memory-utilization"),
        ("--tensor-parallel", "--tensor-parallel-size"),
        # Typos of flags that would be refused or ignored.
        ("--quantisation", None),
        ("--swap-spce", None),
        # Flags of vLLM that only look like ours.
        ("--data-parallel-rank", None),
        ("--ssl-ciphers", None),
        ("--allowed-methods", None),
        ("--code-revision", None),
        ("--max-num-scheduled-tokens", None),
        ("-dpa", None),
    ],
)
def test_only_a_likely_typo_of_a_flag_that_works_gets_a_suggestion(typed, meant, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["serve", typed])
    assert re.findall(r"did you mean (.*)\?", capsys.readouterr().err) == ([meant] if meant else [])


def test_version_and_a_mistyped_command(capsys):
    assert (main(["--version"]), main(["sevre"])) == (0, 2)
    said = capsys.readouterr()
    assert said.out == f"selfright {version('selfright')}\n"
    assert "did you mean serve?" in said.err


def test_help_is_grouped_and_imports_nothing_heavy():
    script = "from selfright.cli.main import main; main(['serve', '--help'])"
    result = subprocess.run(
        [sys.executable, "-P", "-X", "importtime", "-c", script], capture_output=True, text=True, check=True
    )
    imported = set(re.findall(r"\| +(\w+)", result.stderr))
    assert "argparse" in imported
    assert imported.isdisjoint({"torch", "transformers", "numpy", "aiohttp", "pydantic"})
    groups = dict(re.findall(r"^(\w+):\n((?:  .*\n)+)", result.stdout, re.MULTILINE))
    for field in FIELDS.values():
        assert f"  {flag_of(field.name)}" in groups[field.group]
    assert "--swap-space" not in result.stdout
