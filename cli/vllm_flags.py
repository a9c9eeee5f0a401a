"""vLLM's flags that are not ours, so that a `vllm serve` line works, or says why it cannot."""

from ..contract.errors import StartupError

# These tune only vLLM's insides, or ask for what Selfright always does.
_NEEDLESS_SWITCHES = (
    "async_scheduling",
    "disable_async_output_proc",
    "disable_cascade_attn",
    "disable_custom_all_reduce",
    "disable_frontend_multiprocessing",
    "disable_log_stats",
    "disable_mm_preprocessor_cache",
    "disable_uvicorn_access_log",
    "enable_expert_parallel",
    "enable_log_requests",
    "enable_prompt_tokens_details",
    "enable_reasoning",
    "enable_request_id_headers",
    "use_v2_block_manager",
    "worker_use_ray",
)
_NEEDLESS_VALUES = (
    "api_server_count",
    "attention_backend",
    "block_size",
    "compilation_config",
    "cuda_graph_sizes",
    "cudagraph_capture_sizes",
    "guided_decoding_backend",
    "long_prefill_token_threshold",
    "max_log_len",
    "max_num_partial_prefills",
    "max_parallel_loading_workers",
    "max_seq_len_to_capture",
    "mm_encoder_tp_mode",
    "mm_processor_cache_gb",
    "mm_processor_cache_type",
    "num_gpu_blocks_override",
    "num_lookahead_slots",
    "num_scheduler_steps",
    "preemption_mode",
    "prefix_caching_hash_algo",
    "reasoning_parser",
    "scheduler_delay_factor",
    "speculative_disable_by_batch_size",
    "speculative_draft_tensor_parallel_size",
    "speculative_max_model_len",
    "structured_outputs_config",
    "swap_space",
    "tokenizer_pool_size",
    "uvicorn_log_level",
)
# These would change what is served: each with the values that ask for nothing, and the way out.
_UNSUPPORTED: dict[str, tuple[tuple[str, ...], str]] = {
    "allowed_local_media_path": ((), "send local images as data: URLs"),
    "config_format": (("auto", "hf"), "use the model in transformers' format"),
    "cpu_offload_gb": (("0",), "use --tensor-parallel-size to spread the weights"),
    "enable_lora": (("false",), "merge the adapter into the model"),
    "hf_overrides": (("{}",), "edit config.json in a copy of the model's folder"),
    "kv_cache_dtype": (("auto",), "the cache has the model's --dtype"),
    "kv_transfer_config": ((), "each engine keeps a cache of its own"),
    "load_format": (("auto", "hf", "safetensors"), "weights are read from the model's safetensors files"),
    "lora_modules": ((), "merge the adapter into the model"),
    "middleware": ((), "put that work in a proxy in front of the server"),
    "otlp_traces_endpoint": ((), "follow a request through the logs by its X-Request-Id"),
    "override_generation_config": (("{}",), "edit generation_config.json in a copy of the model's folder"),
    "pipeline_parallel_size": (("1",), "use --tensor-parallel-size"),
    "quantization": (("none",), "serve the unquantised model"),
    "response_role": (("assistant",), "replies have the role assistant"),
    "root_path": (("", "/"), "have the proxy strip its prefix"),
    "rope_scaling": ((), "edit config.json in a copy of the model's folder"),
    "runner": (("auto", "generate"), "only generation is served"),
    "scheduling_policy": (("fcfs",), "requests are served in order of arrival"),
    "ssl_ca_certs": ((), "check clients' certificates in a proxy, or use --api-key"),
    "ssl_cert_reqs": (("0",), "check clients' certificates in a proxy, or use --api-key"),
    "task": (("auto", "generate"), "only generation is served"),
    "tokenizer": ((), "put the tokenizer's files in the model's folder"),
    "tokenizer_mode": (("auto",), "the model's tokenizer.json is used"),
    "tokenizer_revision": ((), "--revision chooses the tokenizer too"),
    "uds": ((), "use --host and --port"),
}

VLLM_SWITCHES = (*_NEEDLESS_SWITCHES, "enable_lora")
VLLM_VALUES = (*_NEEDLESS_VALUES, *(name for name in _UNSUPPORTED if name not in VLLM_SWITCHES))
VLLM_LISTS = ("cuda_graph_sizes", "cudagraph_capture_sizes", "lora_modules")  # the others take one value


def notice_for(name: str, value: object) -> str:
    """Raises StartupError if the flag asks for something that is not there."""
    flag, text = "--" + name.replace("_", "-"), str(value).lower()
    if name in _UNSUPPORTED:
        neutral_values, way_out = _UNSUPPORTED[name]
        if text not in neutral_values:
            raise StartupError(f"{flag} is not supported: {way_out}.")
    if name == "enable_log_requests" and text == "false":
        return "--no-enable-log-requests has no effect here; use --disable-log-requests"
    return f"{flag} is vLLM's and has no effect here"
