"""A checkpoint made ready to run: what the leading rank has besides its share of the layers."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...contract.errors import StartupError
from ..device.forward_batch import ForwardBatch
from ..device.tensors import upload
from ..families.base import Family
from ..kernels.linear import WeightLoader
from .decoder import Decoder


def map_checkpoint(family: Family, folder: Path) -> Any:
    """transformers' own model, its weights still in the files' mapped pages: no memory until read."""
    try:
        model, report = family.auto_class.from_pretrained(
            folder, config=family.config, dtype="auto", use_safetensors=True, output_loading_info=True
        )
    except Exception as error:  # each format, and each way of being cut short, raises its own type
        raise StartupError(
            f"The weights in {folder} do not load ({error}); download or copy them again."
        ) from error
    if missing := sorted(report["missing_keys"]):
        raise StartupError(
            f"The checkpoint in {folder} lacks {len(missing)} weights, such as {missing[0]}; "
            "download or copy it again."
        )
    return model.requires_grad_(False)


class LanguageModel:
    def __init__(self, checkpoint: Any, decoder: Decoder, loader: WeightLoader) -> None:
        self.decoder = decoder
        self.device, self.dtype, self.shape = decoder.device, decoder.dtype, decoder.share.shape
        # Replaced by one that drives the other ranks too, or replays a CUDA graph.
        self.run: Callable[[ForwardBatch, Tensor, Tensor | None], Tensor] = decoder.run
        table, head = checkpoint.get_input_embeddings().weight, checkpoint.get_output_embeddings().weight
        # Only a few rows are read at a time, so on CPU they stay in the checkpoint's precision.
        self._table = loader.tensor(table, table.dtype if self.device.type == "cpu" else None)
        if head is table and self.device.type != "cpu":
            self._head: Callable[[Tensor], Tensor] = lambda rows: rows @ self._table.T
        else:
            self._head = loader.product(head)
        self.num_logits = len(head)
        self.num_embeddings = len(table)

    @property
    def page_size(self) -> int:
        return self.decoder.cache.shape.page_size

    def embed(self, token_ids: list[int]) -> Tensor:
        return self._table.index_select(0, upload(np.array(token_ids), self.device)).to(self.decoder.dtype)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden).to(torch.float32)
