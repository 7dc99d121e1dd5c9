"""The fused engine for a model that gives hidden states. A step takes whole texts, and keeps nothing of them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stillshape.arrays import Floats
from stillshape.pipelines.engines.onnxruntime_fused import FusedEngine
from stillshape.pipelines.engines.page_pool import count_pages


class WholeText(NamedTuple):
    token_ids: Sequence[int]
    token_types: Sequence[int]  # empty if all are 0
    wanted: range  # the rows whose hidden states are needed


class WholeTextEngine(FusedEngine):
    def encode(self, texts: Sequence[WholeText]) -> Floats:
        """[wanted rows, hidden] in order, valid until the next step."""
        buffers, counting, rows, chosen, pages = self._buffers, self._counting, 0, 0, 0
        for slot, (token_ids, token_types, wanted) in enumerate(texts):
            own, own_pages = slice(rows, rows + len(token_ids)), count_pages(len(token_ids))
            buffers["input_ids"][own], buffers["slots"][own] = token_ids, slot
            buffers["positions"][own] = counting[: len(token_ids)]
            buffers["page_table"][slot, :own_pages] = range(pages, pages + own_pages)
            buffers["logit_indices"][chosen : chosen + len(wanted)] = counting[own][wanted.start : wanted.stop]
            if "token_types" in buffers:  # a model with one type ignores the tokenizer's
                buffers["token_types"][own] = token_types if token_types and self._model.token_types > 1 else 0
            if "position_ids" in buffers:
                counted = buffers["input_ids"][own] != self._model.padding_id
                buffers["position_ids"][own] = np.where(counted, counted.cumsum() - 1, self._model.max_positions)
            rows, chosen, pages = own.stop, chosen + len(wanted), pages + own_pages
        buffers["live_rows"][0], buffers["live_logit_rows"][0] = rows, chosen
        self._run()
        return buffers["hidden"][:chosen]
