"""A fused model on ONNX Runtime: one session, with every buffer bound once."""

import contextlib
import math
import mmap
from collections.abc import Sequence

import numpy as np
import onnxruntime as ort

from stillshape.arrays import Array, Floats
from stillshape.errors import StillshapeError, check_choice, check_integer
from stillshape.folder import ModelFolder
from stillshape.graph_tools.fused.layout import CACHE_PAGE, WEIGHTS_FILE, FusedLayout, position_bytes
from stillshape.graph_tools.fused.opening import map_weights, read_graph
from stillshape.pipelines.engines import native
from stillshape.pipelines.engines.memory import plan_slots
from stillshape.pipelines.engines.protocol import Capacity, EngineSettings, Segment

_OPTIONS = ("cache_precision", "chunk_length", "providers")
_PROVIDERS = ["CPUExecutionProvider"]
_DEFAULT_CHUNK = 264  # two of the kernels' bands of rows
_LONGEST_CHUNK = 4096
_LEAST_LOGIT_ROWS = 32


class Plan:
    """The sizes that a folder and the settings come to. Making one allocates nothing."""

    def __init__(self, folder: ModelFolder, settings: EngineSettings) -> None:
        options = settings.options
        for name in options:
            check_choice("engine option", name, _OPTIONS)
        if options.get("providers", _PROVIDERS) not in (_PROVIDERS, tuple(_PROVIDERS)):
            raise StillshapeError("A fused model runs on CPUExecutionProvider only. Export the portable form instead.")
        default_cache = "int16" if folder.manifest.precision.startswith("int") else "float32"
        self.cache_precision = check_choice(
            "cache_precision", options.get("cache_precision", default_cache), ("int16", "float32")
        )
        self.layout = FusedLayout.of(folder)
        model = self.layout.architecture
        positions = -(-settings.sequence_length // CACHE_PAGE) * CACHE_PAGE
        slot_shape = (model.kv_heads, positions, position_bytes(model.head_size, self.cache_precision))
        slot_bytes = model.layers * math.prod(slot_shape)
        slots = plan_slots(settings, slot_bytes, self.layout.weights_bytes)
        self.cache_shape = (model.layers, slots, *slot_shape)
        chunk = check_integer("chunk_length", options.get("chunk_length", _DEFAULT_CHUNK))
        if chunk > _LONGEST_CHUNK:
            raise StillshapeError(f"chunk_length {chunk} is past the limit of {_LONGEST_CHUNK}.")
        self.capacity = Capacity(
            slots=slots,
            sequence_length=settings.sequence_length,
            rows=chunk,
            logit_rows=max(slots, _LEAST_LOGIT_ROWS),
            exact=True,
            cache_bytes=slots * slot_bytes,
        )

    @property
    def dimensions(self) -> dict[str, int]:
        _, slots, _, positions, width = self.cache_shape
        rows = {"rows": self.capacity.rows, "logit_rows": self.capacity.logit_rows}
        return {**rows, "slots": slots, "capacity": positions, "position_bytes": width}


class FusedEngine:
    def __init__(self, folder: ModelFolder, settings: EngineSettings) -> None:
        plan = Plan(folder, settings)
        self.capacity = capacity = plan.capacity
        self._weights = np.frombuffer(map_weights(folder, plan.layout), np.uint8)  # must outlive the session
        self._session = self._open_session(folder, plan, settings)
        self._cache = _untouched_memory(plan.cache_shape)
        self._ids, self._positions, self._slots = np.zeros((3, capacity.rows), np.int32)
        self._chosen = np.zeros(capacity.logit_rows, np.int32)
        self._live, self._live_chosen = np.zeros((2, 1), np.int32)
        self._logits: Floats = np.zeros((capacity.logit_rows, plan.layout.architecture.vocabulary), np.float32)
        self._counting = np.arange(max(capacity.sequence_length, capacity.rows), dtype=np.int32)

        inputs = {"input_ids": self._ids, "positions": self._positions, "slots": self._slots}
        inputs |= {"logit_indices": self._chosen, "live_rows": self._live, "live_logit_rows": self._live_chosen}
        inputs["cache"] = self._cache
        outputs = {"logits": self._logits, "updated_cache": self._cache}
        self._binding = self._session.io_binding()
        for bind, arrays in (self._binding.bind_input, inputs), (self._binding.bind_output, outputs):
            for name, array in arrays.items():
                bind(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)

    def _open_session(self, folder: ModelFolder, plan: Plan, settings: EngineSettings) -> ort.InferenceSession:
        native.kernel_name()  # refuses a bad STILLSHAPE_ISA by name
        graph = read_graph(folder, plan.layout)
        options = ort.SessionOptions()
        options.intra_op_num_threads = settings.threads
        if settings.spin_microseconds is not None:
            options.add_session_config_entry("session.intra_op.spin_duration_us", str(settings.spin_microseconds))
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4  # faults reach the user as exceptions
        options.register_custom_ops_library(native.library_path())
        for name, size in plan.dimensions.items():
            options.add_free_dimension_override_by_name(name, size)
        options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
        options.add_external_initializers_from_files_in_memory([WEIGHTS_FILE], [self._weights], [self._weights.nbytes])
        try:
            return ort.InferenceSession(graph, options, providers=_PROVIDERS, enable_fallback=False)
        except Exception as error:  # ONNX Runtime's exceptions share no base class
            raise StillshapeError(f"ONNX Runtime cannot load {folder.path}: {error}") from None

    def step(self, segments: Sequence[Segment]) -> Floats:
        rows = chosen = 0
        for slot, start, token_ids, wanted in segments:
            end = rows + len(token_ids)
            self._ids[rows:end] = token_ids
            self._positions[rows:end] = self._counting[start : start + end - rows]
            self._slots[rows:end] = slot
            self._chosen[chosen : chosen + wanted] = self._counting[end - wanted : end]
            rows, chosen = end, chosen + wanted
        self._live[0], self._live_chosen[0] = rows, chosen
        try:
            self._session.run_with_iobinding(self._binding)
        except Exception as error:
            raise StillshapeError(f"The model failed to run: {error}") from None
        return self._logits[:chosen]

    def copy_prefix(self, source: int, target: int, length: int) -> None:
        whole_pages = -(-length // CACHE_PAGE) * CACHE_PAGE
        for layer in self._cache:  # a layer at a time, numpy sees that the two do not overlap and needs no copy
            layer[target, :, :whole_pages] = layer[source, :, :whole_pages]

    def close(self) -> None:
        vars(self).pop("_binding", None)
        vars(self).pop("_session", None)


def _untouched_memory(shape: tuple[int, ...]) -> Array:
    """Bytes that cost nothing until they are written, a small page at a time."""
    try:
        memory = mmap.mmap(-1, math.prod(shape), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise StillshapeError(f"Cannot reserve {math.prod(shape)} bytes for the cache: {error.strerror}.") from None
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.uint8).reshape(shape)
