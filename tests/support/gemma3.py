"""A small Gemma 3, which is no native family. Its image token is not the one that the encoder fills."""

import torch
import transformers as hf

from support.builders import vocabularies
from support.builders.weights import randomise

_MARKERS = {
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
}
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}:{% for part in message.content %}"
    "{{ '<start_of_image>' if part.type == 'image' else part.text }}{% endfor %}{% endfor %} model:"
)


def build_gemma3(folder):
    special = ["<pad>", "<bos>", "<eos>", *_MARKERS.values()]
    vocabularies.byte_level(special, bos="<bos>", eos="<eos>").save_pretrained(folder)
    tokenizer = hf.AutoTokenizer.from_pretrained(folder, extra_special_tokens=_MARKERS)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    decoder = {"vocab_size": len(tokenizer), "head_dim": 32, "num_key_value_heads": 1}
    config = hf.Gemma3Config(
        text_config=sizes | decoder | {"max_position_embeddings": 1024},
        vision_config=sizes | {"image_size": 64, "patch_size": 8},
        mm_tokens_per_image=16,
        **{f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in _MARKERS.items()},
    )
    model = hf.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    randomise(model, tokenizer, seed=3)
    model.save_pretrained(folder)
    images = hf.Gemma3ImageProcessorPil(size={"height": 64, "width": 64})
    hf.Gemma3Processor(images, tokenizer, _TEMPLATE, image_seq_length=16).save_pretrained(folder)
    return folder
