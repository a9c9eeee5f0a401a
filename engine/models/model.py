"""A checkpoint made ready to run: what the leading rank has besides its share of the layers."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...contract.errors import StartupError
from ..device.forward_batch import Layout
from ..device.tensors import upload
from ..families.base import Family
from ..kernels.linear import Placer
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
    def __init__(self, checkpoint: Any, decoder: Decoder, placer: Placer) -> None:
        self.decoder = decoder
        self.device = decoder.device
        # Replaced by one that drives the other ranks too, or replays a CUDA graph.
        self.run: Callable[[Layout, Tensor, Tensor | None], Tensor] = decoder.run
        table, head = checkpoint.get_input_embeddings().weight, checkpoint.get_output_embeddings().weight
        # Only a few rows are read at a time, so on CPU they stay in the checkpoint's precision.
        self._table = placer.tensor(table, table.dtype if self.device.type == "cpu" else None)
        if head is table and self.device.type != "cpu":
            self._head: Callable[[Tensor], Tensor] = lambda rows: rows @ self._table.T
        else:
            self._head = placer.product(head)
        self.num_logits = len(head)
        self.num_embeddings = len(table)

    def embed(self, token_ids: list[int]) -> Tensor:
        return self._table.index_select(0, upload(np.array(token_ids), self.device)).to(self.decoder.dtype)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden).to(torch.float32)
