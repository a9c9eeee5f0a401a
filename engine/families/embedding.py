"""Embedding models: checkpoints that are loaded without a language-model head."""

from pathlib import Path
from typing import Any

from transformers import AutoModel

from ...contract.embedding import EmbeddingConfig
from ...contract.errors import StartupError
from .base import Family

# Each is tested against sentence-transformers. The last five only with bidirectional attention.
ENCODER_TYPES = (
    *("albert", "bert", "camembert", "deberta-v2", "distilbert", "electra", "modernbert", "mpnet"),
    *("nomic_bert", "roberta", "xlm-roberta", "gemma3_text", "llama", "mistral", "qwen2", "qwen3"),
)


class EmbeddingFamily(Family):
    auto_class = AutoModel
    unused_weights = ("pooler.",)  # BERT's layer for classification


def embedding_family_for(
    folder: Path, config: Any, embedding: EmbeddingConfig, decoder_types: list[str]
) -> EmbeddingFamily:
    kind, types = ("a decoder", decoder_types) if embedding.is_causal else ("an encoder", ENCODER_TYPES)
    if config.model_type not in types:
        raise StartupError(
            f"The native engine does not embed with {kind} of type {config.model_type}. "
            f"Choose one of type {', '.join(types)}, or use --engine vllm."
        )
    # Such code usually makes the attention bidirectional, and without it the vectors would be wrong.
    if config.model_type in decoder_types and "AutoModel" in (getattr(config, "auto_map", None) or {}):
        raise StartupError(
            "This embedding model brings its own code for the decoder, which the native engine does not run; "
            "choose another model, or use --engine vllm."
        )
    return EmbeddingFamily(folder, config, {})
