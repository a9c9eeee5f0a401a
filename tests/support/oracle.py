"""What transformers answers, in float32, to one request alone. It shares no code with the server."""

import functools
import importlib
import json
import sys
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import cachetools
import torch
import transformers
from transformers import AutoConfig, AutoImageProcessor, AutoTokenizer

Model = Path | str  # a folder or a hub name
Message = dict[str, Any]

_PROCESSOR_CLASSES = {
    "gemma3": "Gemma3Processor",
    "gemma4": "Gemma4Processor",
    "gemma4_unified": "Gemma4UnifiedProcessor",
    "idefics3": "Idefics3Processor",
    "llava": "LlavaProcessor",
    "llava_next": "LlavaNextProcessor",
    "mllama": "MllamaProcessor",
    "qwen2_5_vl": "Qwen2_5_VLProcessor",
    "qwen3_vl": "Qwen3VLProcessor",
    "qwen3_5": "Qwen3VLProcessor",
    "qwen3_5_moe": "Qwen3VLProcessor",
}
# Their templates loop over a message's parts, and silently drop content that is a string.
_NEED_PARTS = {"idefics3", "llava", "llava_next"}


class Answer(NamedTuple):
    prompt_ids: list[int]
    output_ids: list[int]  # with the end token, if the model wrote one
    text: str  # the output decoded on its own, without special tokens
    logprobs: list[float]  # one for each output id
    margins: list[float]  # each output id's lead over the runner-up, which tells a near-tie from a bug


# Several tests ask the same question. Messages cannot be hashed, so their text is the key.
_remembered = functools.partial(cachetools.cached, key=lambda *args, **kwargs: repr((args, kwargs)))


@_remembered({})
def greedy(
    model: Model, messages: list[Message], max_tokens: int, *, tools: Any = None, **processor_kwargs: Any
) -> Answer:
    """The reply to OpenAI-style chat messages."""
    return _generate(model, chat_inputs(model, messages, tools=tools, **processor_kwargs), max_tokens)


@_remembered({})
def greedy_completion(model: Model, prompt: str | list[int], max_tokens: int) -> Answer:
    """The continuation of a raw prompt."""
    return _generate(model, _raw_inputs(model, prompt), max_tokens)


@_remembered({})
def prompt_logprobs(model: Model, prompt: str | list[int] | list[Message]) -> list[float | None]:
    """One for each prompt token: None for the first, and for any that has no logit."""
    is_chat = isinstance(prompt[0], dict)
    inputs = chat_inputs(model, prompt) if is_chat else _raw_inputs(model, prompt)
    with torch.inference_mode():
        rows = load_model(model)(**inputs).logits[0].log_softmax(-1)
    followers = inputs["input_ids"][0, 1:].tolist()
    return [None] + [rows[i, t].item() if t < rows.shape[1] else None for i, t in enumerate(followers)]


def chat_inputs(model: Model, messages: list[Message], *, tools: Any = None, **processor_kwargs: Any) -> Any:
    """The tensors that transformers would give the model."""
    model_type = _model_type(model)
    conversation = [_for_template(message, model_type) for message in messages]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    if model_type not in _PROCESSOR_CLASSES:
        return load_tokenizer(model).apply_chat_template(conversation, tools=tools, **options)
    return load_processor(model).apply_chat_template(
        conversation, tools=tools, processor_kwargs=processor_kwargs, **options
    )


@functools.cache
def load_model(model: Model) -> Any:
    sees = _model_type(model) in _PROCESSOR_CLASSES
    auto_class = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    return auto_class.from_pretrained(model, dtype=torch.float32).eval()


@functools.cache
def load_tokenizer(model: Model) -> Any:
    return AutoTokenizer.from_pretrained(model)


@functools.cache
def load_processor(model: Model) -> Any:
    class StillImageProcessor(getattr(transformers, _PROCESSOR_CLASSES[_model_type(model)])):
        def check_argument_for_proper_class(self, argument_name: str, argument: Any) -> None:
            """Qwen's processors insist on a video processor, which needs torchvision and is never used."""

    parts = {
        "image_processor": _load_image_processor(model),
        "tokenizer": load_tokenizer(model),
        "video_processor": None,
        "feature_extractor": None,
    }
    settings, _ = StillImageProcessor.get_processor_dict(model)
    return StillImageProcessor.from_dict(settings | parts)


def _load_image_processor(model: Model) -> Any:
    if _model_type(model) != "gemma4_unified":
        return AutoImageProcessor.from_pretrained(model, backend="pil")

    class UnifiedProcessor(transformers.Gemma4ImageProcessorPil):
        """Its own resizes with torchvision. The rest is Gemma 4's, and then its `patches_merge`."""

        def _preprocess(self, *args: Any, max_soft_tokens: int, **kwargs: Any) -> Any:
            output = super()._preprocess(*args, max_soft_tokens=max_soft_tokens, **kwargs)
            patches, positions = (
                torch.as_tensor(output[key]) for key in ("pixel_values", "image_position_ids")
            )
            merged = [
                source.pad_along_first_dim(
                    *source.patches_merge(each[real], places[real], int(length)), max_soft_tokens
                )
                for each, places, real, length in zip(
                    patches,
                    positions,
                    positions[..., 0] >= 0,
                    output["num_soft_tokens_per_image"],
                    strict=True,
                )
            ]
            output["pixel_values"], output["image_position_ids"] = map(torch.stack, zip(*merged, strict=True))
            return output

    processor = UnifiedProcessor.from_pretrained(model)
    with mock.patch.dict(sys.modules, {"torchvision.transforms.v2": mock.Mock()}):
        source = importlib.import_module("transformers.models.gemma4_unified.image_processing_gemma4_unified")
    return processor


@functools.cache
def _model_type(model: Model) -> str:
    return AutoConfig.from_pretrained(model).model_type


def _for_template(message: Message, model_type: str) -> Message:
    content = message.get("content") or ""
    if isinstance(content, str) and model_type in _NEED_PARTS:
        content = [{"type": "text", "text": content}]
    elif isinstance(content, list) and model_type not in _PROCESSOR_CLASSES:
        content = "\n".join(part["text"] for part in content)
    message = message | {"content": content}
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [
            call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
            for call in calls
        ]
    return message


def _raw_inputs(model: Model, prompt: str | list[int]) -> dict[str, torch.Tensor]:
    ids = torch.tensor([load_tokenizer(model).encode(prompt) if isinstance(prompt, str) else prompt])
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def _generate(model: Model, inputs: Any, max_tokens: int) -> Answer:
    network, tokenizer = load_model(model), load_tokenizer(model)
    unspellable_ids = list(range(len(tokenizer), network.get_output_embeddings().out_features))
    # Only with a static cache does this model get Gemma 4's image mask, which vLLM gives it too.
    cache = {"cache_implementation": "static"} if _model_type(model) == "gemma4_unified" else {}
    with torch.inference_mode():
        result = network.generate(
            **inputs,
            **cache,
            max_new_tokens=max_tokens,
            do_sample=False,
            suppress_tokens=unspellable_ids or None,
            return_dict_in_generate=True,
            output_logits=True,
            output_scores=True,
        )
    prompt_ids = inputs["input_ids"][0].tolist()
    output_ids = result.sequences[0, len(prompt_ids) :].tolist()
    logprobs = torch.cat(result.logits).log_softmax(-1)[range(len(output_ids)), output_ids]
    best, second = torch.cat(result.scores).topk(2).values.unbind(-1)
    text = tokenizer.decode(output_ids, skip_special_tokens=True)
    return Answer(prompt_ids, output_ids, text, logprobs.tolist(), (best - second).tolist())
