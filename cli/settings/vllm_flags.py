"""vLLM's flags that are not ours, so that a `vllm serve` line works, or says why it cannot."""

from typing import Any, get_args

from ...contract.errors import StartupError, shown
from ...contract.formats import ReasoningParser

# These change neither a reply nor who is served: they tune vLLM's internals, or ask for what is always on.
_IGNORED_SWITCHES = (
    "async_scheduling",
    "disable_async_output_proc",
    "disable_cascade_attn",
    "disable_chunked_mm_input",
    "disable_custom_all_reduce",
    "disable_frontend_multiprocessing",
    "disable_hybrid_kv_cache_manager",
    "disable_log_stats",
    "disable_mm_preprocessor_cache",
    "enable_expert_parallel",
    "enable_flashinfer_autotune",
    "enable_mm_embeds",
    "enable_prompt_tokens_details",
    "enable_reasoning",
    "enable_request_id_headers",
    "skip_mm_profiling",
    "use_tqdm_on_load",
    "use_v2_block_manager",
)
_IGNORED_VALUES = (
    "api_server_count",
    "attention_backend",
    "attention_config",
    "block_size",
    "compilation_config",
    "cuda_graph_sizes",
    "cudagraph_capture_sizes",
    "kernel_config",
    "long_prefill_token_threshold",
    "max_cudagraph_capture_size",
    "max_log_len",
    "max_num_partial_prefills",
    "max_parallel_loading_workers",
    "max_seq_len_to_capture",
    "mm_encoder_attn_backend",
    "mm_encoder_tp_mode",
    "mm_processor_cache_gb",
    "mm_processor_cache_type",
    "moe_backend",
    "num_lookahead_slots",
    "num_scheduler_steps",
    "optimization_level",
    "performance_mode",
    "preemption_mode",
    "prefix_caching_hash_algo",
    "renderer_num_workers",
    "safetensors_load_strategy",
    "scheduler_delay_factor",
    "speculative_disable_by_batch_size",
    "speculative_draft_tensor_parallel_size",
    "speculative_max_model_len",
    "stream_interval",
    "swap_space",
    "tokenizer_pool_size",
)
# These are settings of ours under another name: each with the settings that its values ask for.
_RENAMED: dict[str, dict[str, dict[str, Any]]] = {
    "convert": {"embed": {"runner": "pooling"}},
    "disable_uvicorn_access_log": {"true": {"disable_log_requests": True}},
    "enable_log_requests": {"false": {"disable_log_requests": True}},
    "task": {"embed": {"runner": "pooling"}, "generate": {"runner": "generate"}},
    "uvicorn_log_level": {
        level: {"disable_log_requests": True} for level in ("warning", "error", "critical")
    },
    "worker_use_ray": {"true": {"distributed_executor_backend": "ray"}},
}
_RENAMED_SWITCHES = ("disable_uvicorn_access_log", "enable_log_requests", "worker_use_ray")
# These would change what is served: each with what to do instead.
_UNSUPPORTED_SWITCHES = {
    "allow_credentials": "have pages send the key in the Authorization header",
    "enable_force_include_usage": "have requests send stream_options.include_usage",
    "enable_log_outputs": "logs hold no prompt and no reply",
    "enable_lora": "merge the adapter into the model",
    "enable_prompt_embeds": "send prompts as text or token ids",
    "enable_server_load_tracking": "read the load from /metrics or /status",
    "enable_sleep_mode": "stop the server to free its memory",
    "enable_ssl_refresh": "restart the server to change its certificate",
    "return_tokens_as_token_ids": "have requests send return_tokens_as_token_ids",
    "skip_tokenizer_init": "send token ids, and ask for return_token_ids",
    "trust_request_chat_template": "use --chat-template",
}
# The same for flags with a value. Each lists first the values that change nothing, which are accepted.
_UNSUPPORTED_VALUES: dict[str, tuple[tuple[str, ...], str]] = {
    "allowed_local_media_path": ((), "send local images as data: URLs"),
    "config_format": (("auto", "hf"), "use the model in transformers' format"),
    "convert": (("auto", "none"), "only generation and embeddings are served"),
    "cpu_offload_gb": (("0",), "use --tensor-parallel-size to spread the weights"),
    "data_parallel_size_local": ((), "use --data-parallel-size, and Ray for several machines"),
    "decode_context_parallel_size": (("1",), "use --tensor-parallel-size"),
    "device_ids": ((), "set CUDA_VISIBLE_DEVICES"),
    "guided_decoding_backend": (
        ("auto", "guidance", "lm-format-enforcer", "outlines", "xgrammar"),
        "have requests send such options in structured_outputs",
    ),
    "hf_overrides": (("{}",), "edit config.json in a copy of the model's folder"),
    "kv_cache_dtype": (("auto",), "the cache has the model's --dtype"),
    "kv_offloading_size": (("0",), "each engine keeps its cache on its own device"),
    "kv_transfer_config": ((), "each engine keeps its cache on its own device"),
    "load_format": (("auto", "hf", "safetensors"), "weights are read from the model's safetensors files"),
    "logits_processors": ((), "have requests send logit_bias or response_format"),
    "logprobs_mode": (("raw_logprobs",), "logprobs are the model's own, before sampling"),
    "max_lora_rank": ((), "merge the adapter into the model"),
    "max_loras": ((), "merge the adapter into the model"),
    "max_num_queued_reqs": ((), "use --max-queued-requests"),
    "media_io_kwargs": (("{}",), "images are decoded one way, and there is no video"),
    "middleware": ((), "put that work in a proxy in front of the server"),
    "nnodes": (("1",), "use --distributed-executor-backend ray"),
    "otlp_traces_endpoint": ((), "follow a request through the logs by its X-Request-Id"),
    "override_generation_config": (("{}",), "edit generation_config.json in a copy of the model's folder"),
    "pipeline_parallel_size": (("1",), "use --tensor-parallel-size"),
    "quantization": (("none",), "serve the unquantised model"),
    "response_role": (("assistant",), "replies have the role assistant"),
    "root_path": (("", "/"), "have the proxy strip its prefix"),
    "rope_scaling": ((), "edit config.json in a copy of the model's folder"),
    "scheduling_policy": (("fcfs",), "requests have no priorities"),
    "ssl_ca_certs": ((), "check clients' certificates in a proxy, or use --api-key"),
    "ssl_cert_reqs": (("0",), "check clients' certificates in a proxy, or use --api-key"),
    "structured_outputs_config": ((), "have requests send such options in structured_outputs"),
    "task": (("auto",), "only generation and embeddings are served"),
    "tokenizer": ((), "put the tokenizer's files in the model's folder"),
    "tokenizer_mode": (("auto", "hf"), "the model's tokenizer.json is used"),
    "tokenizer_revision": ((), "--revision chooses the tokenizer too"),
    "tool_parser_plugin": (("",), "choose a --tool-call-parser that is built in"),
    "uds": ((), "use --host and --port"),
}
# vLLM's names for formats of calls that Selfright does not have.
_OTHER_TOOL_CALL_PARSERS = (
    *("apertus", "cohere_command3", "cohere_command4", "dots", "ernie45", "gigachat3", "granite-20b-fc"),
    *("hf", "hunyuan_a13b", "hy_v3", "hy_v4", "internlm", "k2_horizon", "kimi_k3", "minicpm5"),
    *("minimax_m3", "phi4_mini_json", "plamo3", "step3", "xlam"),
)

# These are about HTTP, prompts, sampling and replies, which Selfright handles whichever engine runs.
# With `--engine vllm`, every other flag goes to vLLM.
SERVER_FLAGS = {
    *_RENAMED,
    *_UNSUPPORTED_SWITCHES.keys() - {"enable_lora"},
    "allowed_local_media_path",
    "api_server_count",
    "config_format",
    "data_parallel_size_local",
    "device_ids",
    "disable_frontend_multiprocessing",
    "disable_log_stats",
    "enable_mm_embeds",
    "enable_prompt_tokens_details",
    "enable_reasoning",
    "enable_request_id_headers",
    "guided_decoding_backend",
    "logits_processors",
    "logprobs_mode",
    "max_log_len",
    "max_num_queued_reqs",
    "media_io_kwargs",
    "middleware",
    "nnodes",
    "otlp_traces_endpoint",
    "override_generation_config",
    "renderer_num_workers",
    "response_role",
    "root_path",
    "scheduling_policy",
    "ssl_ca_certs",
    "ssl_cert_reqs",
    "stream_interval",
    "structured_outputs_config",
    "tokenizer",
    "tokenizer_mode",
    "tokenizer_pool_size",
    "tokenizer_revision",
    "tool_parser_plugin",
    "uds",
}

VLLM_SWITCHES = (*_IGNORED_SWITCHES, *_RENAMED_SWITCHES, *_UNSUPPORTED_SWITCHES)
VLLM_VALUES = (*_IGNORED_VALUES, "uvicorn_log_level", "num_gpu_blocks_override", *_UNSUPPORTED_VALUES)
# The others take one value.
VLLM_LISTS = ("cuda_graph_sizes", "cudagraph_capture_sizes", "logits_processors")
VLLM_OBJECTS = (
    *(name for name in VLLM_VALUES if name.endswith(("_config", "_kwargs"))),
    "hf_overrides",
    "rope_scaling",
)


def our_settings_for(name: str, value: object) -> dict[str, Any]:
    return _RENAMED.get(name, {}).get(str(value).lower(), {})


def is_unknown_parser(name: str, value: object) -> bool:
    """Whether a flag names a parser for which the chat template has to stand in."""
    if name == "reasoning_parser":
        return isinstance(value, str) and value not in get_args(ReasoningParser)
    return name == "tool_call_parser" and value in _OTHER_TOOL_CALL_PARSERS


def notice_for(name: str, value: object) -> str:
    """Raises StartupError if the flag asks for a feature that Selfright lacks."""
    flag, text = "--" + name.replace("_", "-"), str(value).lower()
    other_engine = "" if name in SERVER_FLAGS else ", or use --engine vllm"
    if name in _UNSUPPORTED_SWITCHES and text != "false":
        raise StartupError(f"{flag} is not supported: {_UNSUPPORTED_SWITCHES[name]}{other_engine}.")
    if name == "structured_outputs_config" and isinstance(value, dict):
        _check_structured_outputs(value)
    elif name in _UNSUPPORTED_VALUES:
        neutral_values, way_out = _UNSUPPORTED_VALUES[name]
        if text not in neutral_values:
            raise StartupError(f"{flag} is not supported: {way_out}{other_engine}.")
    if name == "enable_mm_embeds" and text == "false":
        raise StartupError(
            "--no-enable-mm-embeds is not supported: image_embeds are checked, and then served."
        )
    return f"{flag} is vLLM's and has no effect here"


def _check_structured_outputs(config: dict[str, Any]) -> None:
    """Any option that is set is refused, but for values that ask for what happens anyway."""
    for member, value in config.items():
        flag = "guided_decoding_backend" if member == "backend" else "structured_outputs_config"
        neutral_values, way_out = _UNSUPPORTED_VALUES[flag]
        if value and str(value).lower() not in neutral_values:
            raise StartupError(f"{shown(member)} in --structured-outputs-config is not supported: {way_out}.")
