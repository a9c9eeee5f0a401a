"""vLLM as the engine. This package runs in vLLM's own environment. Start with `main.py`.

vLLM manages the KV cache and runs the model. The loop, the sampler, the grammars, the canary and the recovery
policy are the native engine's. So a step stops halfway: vLLM computes logits, our sampler picks the tokens,
and vLLM finishes the step with them. A logits processor could force those tokens too, but vLLM would then
sample a second time. To vLLM, every request is greedy and never ends by itself.

This uses parts of vLLM that are no public interface, so `cli/launcher/vllm_python.py` pins its version.
"""
