"""Every setting of a server, once. Flags, environment variables and config files are derived from this."""

import re
import sys
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from .formats import ReasoningParser, ToolCallParser
from .model import Capacity, Limits

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
NGRAM = "[ngram]"
AUTO = -1  # as max_model_len: the longest that the model and the cache allow
ALL = -1  # as a number of logprobs: the whole vocabulary
SECRETS = ("api_key", "hf_token")  # the settings that no message may quote

Count = Annotated[int, Meta(ge=1, le=2**31)]
Seconds = Annotated[float, Meta(gt=0, le=1e7)]


def _about(group: str, description: str) -> Meta:
    return Meta(description=description, extra={"group": group})


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    model: Annotated[str, _about("model", "A hub name or a folder.")] = DEFAULT_MODEL
    served_model_name: Annotated[
        tuple[str, ...], _about("model", "Names that requests may use. Replies carry the first.")
    ] = ()
    revision: Annotated[str | None, _about("model", "A branch, tag or commit on the hub.")] = None
    download_dir: Annotated[str | None, _about("model", "Where downloads are kept.")] = None
    hf_token: Annotated[
        str | None, _about("model", "The token for downloads. Default: HF_TOKEN or the saved login.")
    ] = None
    trust_remote_code: Annotated[
        bool, _about("model", "Run configuration and tokenizer code that comes with the model.")
    ] = False
    runner: Annotated[
        Literal["auto", "generate", "pooling"],
        _about("model", "generate serves text, and pooling serves embeddings. auto reads the model's files."),
    ] = "auto"
    model_impl: Annotated[
        Literal["auto", "transformers", "vllm"],
        _about("model", "transformers runs its own modules even where the engine has faster ones."),
    ] = "auto"
    dtype: Annotated[
        Literal["auto", "float32", "float", "float16", "half", "bfloat16"],
        _about(
            "model", "Precision. auto is 16 bits on CUDA, and bfloat16 on a CPU that has it, if stored so."
        ),
    ] = "auto"
    device: Annotated[Literal["auto", "cpu", "cuda"], _about("model", "auto is CUDA if there is a GPU.")] = (
        "auto"
    )
    seed: Annotated[
        Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None,
        _about("model", "Makes the seeds chosen for unseeded requests repeatable."),
    ] = None
    chat_template: Annotated[str | None, _about("model", "A Jinja template, or a file with one.")] = None
    chat_template_content_format: Annotated[
        Literal["auto", "string", "openai"],
        _about("model", "How the template gets a message's text: as a string, or as a list of parts."),
    ] = "auto"
    default_chat_template_kwargs: Annotated[
        dict[str, Any], _about("model", "JSON variables for the chat template. A request's own win.")
    ] = {}
    generation_config: Annotated[
        Literal["auto", "vllm"],
        _about("model", "auto takes sampling defaults from generation_config.json; vllm uses neutral ones."),
    ] = "auto"

    engine: Annotated[
        Literal["native", "vllm"], _about("engine", "What runs the model: Selfright's own engine, or vLLM.")
    ] = "native"
    engine_python: Annotated[
        str | None,
        _about("engine", "The Python of vLLM's environment. Default: that of `vllm` on the path."),
    ] = None
    engine_args: Annotated[
        tuple[str, ...], _about("engine", "Arguments for vLLM's own parser. Its flags are collected here.")
    ] = ()
    lora_modules: Annotated[
        dict[str, str], _about("engine", "LoRA adapters to serve as model names, as NAME=PATH. vLLM only.")
    ] = {}

    host: Annotated[str, _about("network", "The address to listen on.")] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535), _about("network", "The port; 0 picks a free one.")] = 8000
    hand_over_port: Annotated[
        bool,
        _about(
            "network",
            "Share the port with the next server that has this flag, so that an upgrade loses no request. "
            "Linux only.",
        ),
    ] = False
    api_key: Annotated[tuple[str, ...], _about("network", "Require one of these bearer keys.")] = ()
    ssl_certfile: Annotated[str | None, _about("network", "Serve TLS with this certificate.")] = None
    ssl_keyfile: Annotated[str | None, _about("network", "The certificate's private key.")] = None
    allowed_origins: Annotated[
        tuple[str, ...], _about("network", "Origins whose pages may call the API (CORS); * is any.")
    ] = ()
    disable_log_requests: Annotated[
        bool, _about("network", "Log only the requests that end in an error.")
    ] = False
    disable_fastapi_docs: Annotated[bool, _about("network", "Do not serve /openapi.json.")] = False

    max_model_len: Annotated[
        Annotated[int, Meta(ge=AUTO, le=2**31)] | None,
        _about(
            "capacity",
            "Tokens in a prompt and its reply; auto or -1 is the most that the model and the cache allow. "
            "Default: the model's own.",
        ),
    ] = None
    max_num_seqs: Annotated[
        Count | None, _about("capacity", "Choices that run at once. Default: 64 on CPU, 256 on CUDA.")
    ] = None
    max_num_batched_tokens: Annotated[
        Count | None, _about("capacity", "Tokens in one step. Default: 512 on CPU, 8192 on CUDA.")
    ] = None
    max_logprobs: Annotated[
        int,
        Meta(ge=ALL, le=2**31),
        _about("capacity", "The most top logprobs that a request may ask for; -1 is the whole vocabulary."),
    ] = 20
    enable_chunked_prefill: Annotated[bool, _about("capacity", "Let a prompt span steps.")] = True
    enable_prefix_caching: Annotated[bool, _about("capacity", "Reuse the pages of known prefixes.")] = True
    gpu_memory_utilization: Annotated[
        float, Meta(gt=0, le=1), _about("capacity", "The share of each card's memory to use.")
    ] = 0.9
    kv_cache_memory_bytes: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        _about("capacity", "The size of each rank's cache, such as 4GiB. Default: from the memory there is."),
    ] = None
    kv_cache_tokens: Annotated[
        Count | None,
        _about("capacity", "The cache's size in tokens, unless --kv-cache-memory-bytes is given."),
    ] = None
    enforce_eager: Annotated[bool, _about("capacity", "Do not use CUDA graphs.")] = False
    batch_invariant: Annotated[
        bool, _about("capacity", "Give a token the same logits in any batch, or refuse to start.")
    ] = False
    max_queued_requests: Annotated[
        int, Meta(ge=0), _about("capacity", "Requests that may wait beyond those that run; more get 429.")
    ] = 1024
    queue_timeout: Annotated[Seconds, _about("capacity", "Seconds that a request may wait to start.")] = 300
    request_timeout: Annotated[
        Seconds | None, _about("capacity", "Seconds that a whole request may take. Default: no limit.")
    ] = None

    language_model_only: Annotated[bool, _about("images", "Refuse images, and keep no memory for them.")] = (
        False
    )
    limit_mm_per_prompt: Annotated[
        dict[str, Annotated[int, Meta(ge=0)]],
        _about("images", "Images in one request, as image=1 or JSON. Default: 16."),
    ] = {}
    mm_processor_kwargs: Annotated[
        dict[str, Any], _about("images", "JSON settings for the model's image processor.")
    ] = {}
    allowed_media_domains: Annotated[
        tuple[str, ...], _about("images", "Fetch image URLs only from these hosts, which may be private.")
    ] = ()

    enable_auto_tool_choice: Annotated[
        bool, _about("tools", "Accepted for compatibility with vLLM: tool_choice auto is always on.")
    ] = False
    tool_call_parser: Annotated[
        ToolCallParser | None,
        _about("tools", "How the model writes tool calls. Default: read from its chat template."),
    ] = None
    reasoning_parser: Annotated[
        ReasoningParser | None,
        _about("tools", "How the model marks its thought. Default: read from its chat template."),
    ] = None

    speculative_model: Annotated[
        str | None, _about("speculation", f"A draft model, or {NGRAM} to look guesses up in the prompt.")
    ] = None
    num_speculative_tokens: Annotated[
        int, Meta(ge=1, le=32), _about("speculation", "Tokens guessed in each step.")
    ] = 5
    ngram_prompt_lookup_max: Annotated[Count, _about("speculation", "The longest n-gram to look up.")] = 4
    ngram_prompt_lookup_min: Annotated[Count, _about("speculation", "The shortest n-gram to look up.")] = 2

    tensor_parallel_size: Annotated[Count, _about("scale", "Devices that share one copy of the model.")] = 1
    data_parallel_size: Annotated[Count, _about("scale", "Copies of the model behind the gateway.")] = 1
    distributed_executor_backend: Annotated[
        Literal["mp", "ray"], _about("scale", "mp runs engines here; ray places them on a Ray cluster.")
    ] = "mp"

    hang_timeout: Annotated[
        Seconds, _about("recovery", "The fewest seconds without progress that count as a hang.")
    ] = 10
    standby: Annotated[
        bool | None,
        _about(
            "recovery",
            "Keep a second engine ready to take over. Default: on where it shares the weights, which is the "
            "native engine on a CPU under Linux.",
        ),
    ] = None
    max_engine_growth_bytes: Annotated[
        int,
        Meta(ge=1),
        _about("recovery", "Replace an engine whose host memory has grown by this much, beside its cache."),
    ] = 4 * 2**30
    keep_pages: Annotated[
        bool | None,
        _about(
            "recovery",
            "Keep the KV cache through a fault, so that streams need not compute it again. Default: on for "
            "the native engine under Linux.",
        ),
    ] = None
    kept_pages_memory_bytes: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        _about(
            "recovery",
            "Keep each rank's pages in a copy of at most this size. Default: no copy on CPU; on CUDA, the "
            "ranks share a quarter of the host's memory.",
        ),
    ] = None
    shutdown_timeout: Annotated[
        float, Meta(ge=0, le=1e7), _about("recovery", "Seconds that SIGTERM gives live requests to finish.")
    ] = 30
    incident_dir: Annotated[
        str | None, _about("recovery", "Write each fault's suspect jobs here, for selfright replay.")
    ] = None
    state_dir: Annotated[
        str | None,
        _about(
            "recovery",
            "Keep stored responses and the quarantine here, so that the next server finishes background "
            "responses. Default: in memory.",
        ),
    ] = None
    store_max_bytes: Annotated[
        Annotated[int, Meta(ge=2**20)] | None,
        _about("recovery", "The most that stored responses take. Default: 256MiB, or 2GiB with --state-dir."),
    ] = None
    store_max_age: Annotated[
        float, Meta(gt=0, le=1e9), _about("recovery", "Seconds for which a response stays stored.")
    ] = 2_592_000
    start_method: Annotated[
        Literal["auto", "fork", "spawn"],
        _about("recovery", "How engines start. auto forks on Linux; spawn loads the model each time."),
    ] = "auto"
    enable_fault_injection: Annotated[
        bool, _about("recovery", "Add /admin/faults, which breaks the engine on demand.")
    ] = False

    @property
    def model_names(self) -> tuple[str, ...]:
        return self.served_model_name or (self.model,)

    @property
    def keeps_pages(self) -> bool:
        return self.keep_pages is not False and self.engine == "native" and sys.platform == "linux"

    @property
    def num_ranks(self) -> int:
        """The processes of one engine. Pipeline stages are vLLM's alone, so they are among its arguments."""
        stages = re.findall(r"(?:--pipeline.parallel.size|-pp)[= ](\d+)", " ".join(self.engine_args))
        return self.tensor_parallel_size * max(1, int(stages[-1]) if stages else 1)

    @property
    def max_images(self) -> int:
        return 0 if self.language_model_only else self.limit_mm_per_prompt.get("image", 16)

    @property
    def draft_model(self) -> str | None:
        return None if self.speculative_model == NGRAM else self.speculative_model

    @property
    def fixed_cache_tokens(self) -> int | None:
        return None if self.kv_cache_memory_bytes else self.kv_cache_tokens

    def limits_within(self, limits: Limits, capacity: Capacity) -> Limits:
        """The limits that callers are told. Under AUTO they depend on the cache, which an engine measures."""
        limits = capacity.limits or limits
        if self.max_model_len != AUTO:
            return limits
        return msgspec.structs.replace(limits, max_model_len=min(limits.max_model_len, capacity.num_tokens))
