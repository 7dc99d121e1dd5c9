"""A GGUF file's tensors under their names in transformers, with what llama.cpp's converter did to them undone."""

import contextlib
import dataclasses
import math
import re
from typing import Any

import gguf
import numpy as np

from stillshape import patches
from stillshape.arrays import Array
from stillshape.errors import StillshapeError
from stillshape.graph_tools.checkpoint.coded_tensor import CodedTensor, as_floats
from stillshape.graph_tools.checkpoint.gguf_files.blocks import FLOAT_TYPES, open_rows, take_columns
from stillshape.graph_tools.checkpoint.gguf_files.metadata import ASSISTANT, Metadata
from stillshape.graph_tools.checkpoint.gguf_files.rows import alternate, change_rows, multiply_rows, take_rows
from stillshape.graph_tools.checkpoint.protocol import Tensor
from stillshape.graph_tools.checkpoint.small_tensor import SmallTensor
from stillshape.patches.description import Part
from stillshape.patches.rotary import half_split_rows

# By the end of transformers' name: those that the gguf package's table lacks. A gate and its matrix are two tensors.
_OWN_NAMES = {
    r"(experts\.gate_up_proj|sparse_moe\.input_linear\.weight)": "ffn_gate_up_exps.weight",
    r"(experts\.down_proj|sparse_moe\.output_linear\.weight)": "ffn_down_exps.weight",
    r"experts\.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    r"experts\.down_proj_bias": "ffn_down_exps.bias",
    r"shared_mlp\.input_linear\.weight": "ffn_gate_up{shared}.weight",
    r"shared_mlp\.output_linear\.weight": "ffn_down{shared}.weight",
    r"router\.scale": "ffn_gate_inp.scale",
    r"router\.per_expert_scale": "ffn_down_exps.scale",
    r"self_attn\.sinks": "attn_sinks.weight",
    r"layer_scalar": "layer_output_scale.weight",
    r"mixer\.experts\.up_proj": "ffn_up_exps.weight",
    r"(expert_bias|e_score_correction_bias)": "exp_probs_b.bias",
    r"self_attn\.(g|gate)_proj\.weight": "attn_gate.weight",
    r"post_operator_norm\.weight": "post_attention_norm.weight",
    r"post_ffn_norm\.weight": "post_ffw_norm.weight",
    r"dt_bias": "ssm_dt.bias",
    r"(enorm|pre_fc_norm_embedding)\.weight": "nextn.enorm.weight",
    r"(hnorm|pre_fc_norm_hidden)\.weight": "nextn.hnorm.weight",
    r"(eh_proj|mtp\.fc)\.weight": "nextn.eh_proj.weight",
    r"(shared_head\.norm|mtp\.norm|mtp\.layers\.1\.final_layernorm)\.weight": "nextn.shared_head_norm.weight",
    r"mtp\.layers\.1\.norm\.weight": "post_attention_norm.weight",
}
# Matrices that may be stored as one: its name, and how many of their own lengths before its end they start, or 0.
_JOINED = {
    **{"attn_q": ("attn_qkv", 0), "attn_k": ("attn_qkv", 2), "attn_v": ("attn_qkv", 1)},
    **{"attn_qkv": ("attn_qkv_gate", 0), "attn_gate": ("attn_qkv_gate", 1)},
    **{"ssm_beta": ("ssm_beta_alpha", 0), "ssm_alpha": ("ssm_beta_alpha", 1)},
}
_ROTATE_NEIGHBOURS = ("granite", "granitehybrid", "granitemoe", "llama", "mistral3", "muse-glimmer", "smollm3")
_NAMED_AS = {
    "lfm3": "lfm2",
    "muse-glimmer": "gemma3",
    ASSISTANT: "gemma4",
}  # those that are newer than the gguf package
_PREDICTOR_LAYER = re.compile(r"^mtp\.layers\.\d\.(?=mixer)|^mtp\.layers\.0\.")
_LAYER = re.compile(r"\.(?:layers|h)\.(\d+)\.")


class TensorFinder:
    def __init__(self, file: Metadata, config: dict[str, Any]) -> None:
        self._file, self._config = file, config
        self._description = patches.describe(config)
        known = _NAMED_AS.get(file.architecture, file.architecture)
        (architecture,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == known)
        self._names = gguf.get_tensor_name_map(architecture, file.layers + 1)

    def find_all(self) -> dict[str, Tensor]:
        """Those that the architecture's patch asks for. Any other would change the answer, so it is refused."""
        found: dict[str, Tensor] = {}
        for name, parts in self._description.tensors.items():
            if name == "head.weight" and self._description.architecture.tied_head:
                continue
            self._add(parts, found)
        predictor = patches.describe_predictor(self._config)
        if predictor and self._stored_name(predictor.first_part.name) in self._file.entries:
            with contextlib.suppress(
                StillshapeError
            ):  # the checkpoint then says what its head lacks, and leaves it out
                for parts in predictor.tensors.values():
                    self._add(parts, found)
        if unused := [name for name in self._file.entries if not self._is_accounted_for(name)]:
            raise StillshapeError(f"{self._file.path} has the tensor {unused[0]}, which is not supported.")
        return found

    def _add(self, parts: list[Part], found: dict[str, Tensor]) -> None:
        for part in (self._as_stored(part) for part in parts if part.fill is None and part.name not in found):
            found[part.name] = found.get(part.name) or self._find(part)

    def _as_stored(self, part: Part) -> Part:
        """The first of its layouts that the file has under a name of its own, or else the very first."""
        other: Part | None = part
        while other and self._stored_name(other.name) not in self._file.entries:
            other = other.otherwise
        return other or part

    def _is_accounted_for(self, name: str) -> bool:
        layer = re.match(r"blk\.(\d+)\.", name)
        if name in self._file.tensors_read or layer is None:
            return name in self._file.tensors_read
        predicts_further = self._file.layers <= int(layer[1]) < self._file.get("block_count") + self._file.has_predictor
        shares_keys = 0 < self._file.layers - int(layer[1]) <= self._config.get("num_kv_shared_layers", 0)
        return predicts_further or (shares_keys and bool(re.search(r"\.attn_[kv]", name)))

    def _find(self, part: Part) -> Tensor:
        shape = part.stored_shape
        is_matrix, is_convolution = len(part.shape) == 2, len(part.shape) == 1 and len(shape) == 3
        width = shape[-2 if part.transposed else -1] if is_matrix or is_convolution else 1
        rows = self._undo(part, self._open(self._stored_name(part.name), math.prod(shape) // width, width))
        if is_matrix:
            return dataclasses.replace(rows, shape=shape, flipped=part.transposed)
        return SmallTensor(rows.path, shape, lambda: rows.read(np.arange(rows.shape[0])))

    def _stored_name(self, name: str) -> str:
        if name.startswith(("pre_projection.", "post_projection.")):
            return f"nextn.{name}"
        if name.startswith("mtp."):  # it is the layer after the last
            name = f"model.layers.{self._file.layers}.{_PREDICTOR_LAYER.sub('', name)}"
        layer = _LAYER.search(name)
        for ending, stored in _OWN_NAMES.items():
            if layer and re.search(rf"{ending}$", name):
                return (
                    f"blk.{layer[1]}.{stored.format(shared='_shexp' if self._config.get('num_local_experts') else '')}"
                )
        if self._file.architecture.startswith("nemotron_h"):
            name = re.sub(r"^model\.", "backbone.", name)
        if self._file.architecture == "lfm3":
            name = name.replace("model.embedding_norm.", "output_norm.")
        return self._names.get_name(name, try_suffixes=(".weight", ".bias")) or name

    def _open(self, name: str, count: int, width: int) -> CodedTensor:
        """[count, width]"""
        entries, module = self._file.entries, name.split(".")[2] if name.startswith("blk.") else ""
        if name not in entries and "gate_up" in module:
            gate, up = (self._open(name.replace("gate_up", role), count // 2, width) for role in ("gate", "up"))
            if self._file.architecture == "gpt-oss":
                return alternate(gate, up, 1)
            return alternate(gate, up, self._file.shape(name.replace("gate_up", "up"))[-2])
        if (
            name not in entries
            and module in _JOINED
            and (joined := name.replace(module, _JOINED[module][0])) in entries
        ):
            before_end = _JOINED[module][1]
            total = max(entries[joined].shape[0], count, before_end * count)
            start = total - before_end * count if before_end else 0
            return take_rows(self._open(joined, total, width), np.arange(start, start + count))
        shape = self._file.shape(name)
        if math.prod(shape) != count * width or (shape[-1] != width and not self._is_flat(name, width)):
            raise StillshapeError(
                f"{name} in {self._file.path} has shape {list(shape)}, but its metadata implies {[count, width]}."
            )
        self._file.tensors_read.add(name)
        return self._with_scale(name, open_rows(entries[name], width))

    def _with_scale(self, name: str, rows: CodedTensor) -> CodedTensor:
        """A matrix may have one more scale beside it, as NVFP4 does, and a stack has one for each expert."""
        file, stem = self._file, name.removesuffix(".weight")
        # These say how to round the inputs and the cache, which the kernels do in their own way.
        file.tensors_read |= {f"{stem}.{hint}" for hint in ("input_scale", "k_scale", "v_scale")}
        is_routers = self._file.architecture == "gemma4" and stem.endswith(("ffn_gate_inp", "ffn_down_exps"))
        if (scale := f"{stem}.scale") not in file.entries or is_routers or len(file.shape(name)) < 2:
            return rows
        matrices = math.prod(file.shape(name)[:-2])
        if stem == "token_embd" or file.shape(scale) != (matrices,):
            return rows  # it stays unread, and is refused
        if not np.isfinite(factors := np.array(file.vector(scale), np.float32)).all():
            raise StillshapeError(f"{scale} in {file.path} holds NaN or infinity: the file is damaged.")
        return multiply_rows(rows, factors, rows.shape[0] // matrices)

    def _is_flat(self, name: str, width: int) -> bool:
        return width == 1 and self._file.entries[name].kind.name in FLOAT_TYPES

    def _undo(self, part: Part, rows: CodedTensor) -> CodedTensor:
        name, count = part.name, rows.shape[0]
        if self._file.architecture in _ROTATE_NEIGHBOURS and re.search(r"\.[qk]_proj\.", name):
            size = self._config["head_dim"]
            rows = take_rows(rows, np.array(half_split_rows(count // size, size, size)))
        if ".query_key_value." in name:
            rows = take_rows(
                rows, np.arange(count).reshape(3, self._config["num_attention_heads"], -1).swapaxes(0, 1).ravel()
            )
        if (
            self._file.architecture.startswith("qwen35")
            and ".linear_attn." in name
            and not name.endswith(".norm.weight")
        ):
            rows = self._regroup_value_heads(name, rows)
        if name.endswith(".A_log"):
            rows = change_rows(rows, lambda rates: np.log(np.maximum(-as_floats(rates), np.finfo(np.float32).tiny)))
        return change_rows(rows, lambda gains: as_floats(gains) - np.float32(part.added)) if part.added else rows

    def _regroup_value_heads(self, name: str, rows: CodedTensor) -> CodedTensor:
        """The converter deals Qwen3.5's value heads out to the key heads in turn."""
        heads, key_heads = self._config["linear_num_value_heads"], self._config["linear_num_key_heads"]

        def order(count: int) -> Array:
            return np.arange(count).reshape(heads // key_heads, key_heads, -1).swapaxes(0, 1).ravel()

        if ".out_proj." in name:
            return change_rows(rows, lambda values: take_columns(values, order(rows.shape[1])))
        keys = 2 * key_heads * self._config["linear_key_head_dim"] if re.search(r"qkv|conv1d", name) else 0
        return take_rows(rows, np.concatenate([np.arange(keys), keys + order(rows.shape[0] - keys)]))
