"""A fused model on ONNX Runtime: one session, with every buffer bound once."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnxruntime as ort

from stillshape import kernel_library
from stillshape.arrays import Array, Floats
from stillshape.errors import StillshapeError
from stillshape.folder import ModelFolder
from stillshape.graph_tools.fused.layout import ASSISTANT_WEIGHTS, WEIGHTS_FILE, FusedLayout
from stillshape.graph_tools.fused.opening import map_weights, read_graph
from stillshape.pipelines.engines import native
from stillshape.pipelines.engines.cache_layout import COPIES
from stillshape.pipelines.engines.cache_plan import PROVIDERS, FusedOptions, copy_bytes, plan_cache, plan_whole_texts
from stillshape.pipelines.engines.fused_cache import FusedCache
from stillshape.pipelines.engines.page_pool import PAGE
from stillshape.pipelines.engines.protocol import Capacity, DraftingEngine, EngineSettings, Segment, StateCheckpoint

_LEAST_LOGIT_ROWS = 32


class FusedSizes:
    """The sizes that a folder and the settings come to. Working them out allocates nothing."""

    def __init__(self, folder: ModelFolder, settings: EngineSettings) -> None:
        options = FusedOptions.read(folder, settings.options)
        self.cache_precision, self.layout, chunk = options.cache_precision, FusedLayout.of(folder), options.chunk
        self.usual_rows = chunk
        if self.layout.architecture.assists:
            raise StillshapeError(f"{folder.manifest.source} is an assistant. Give it as a Gemma 4's draft_model.")
        if settings.assistant:
            self.layout = dataclasses.replace(self.layout, assistant=FusedLayout.of(settings.assistant))
        if is_headless := self.layout.architecture.output == "hidden":
            chunk = max(chunk, settings.sequence_length)
        self.cache = plan = (
            plan_whole_texts(self.layout, chunk, options) if is_headless else plan_cache(self.layout, settings, options)
        )
        self.capacity = Capacity(
            slots=plan.slots,
            sequence_length=settings.sequence_length,
            rows=chunk,
            logit_rows=chunk if is_headless else max(plan.slots, _LEAST_LOGIT_ROWS),
            exact=True,
            cache_bytes=plan.bytes,
            spare_slots=plan.all_slots - plan.slots,
            pages=plan.pages,
            page_bytes=sum(PAGE * place.position_bytes for place in plan.places if not place.per_slot),
            slot_bytes=sum(math.prod(place.shape) for place in plan.places if place.per_slot)
            + COPIES * copy_bytes(plan.places),
        )
        self.dimensions = {"rows": chunk, "logit_rows": self.capacity.logit_rows, "slots": plan.all_slots}
        self.dimensions |= {"places": len(plan.places), "pages": plan.sequence_pages}
        self.dimensions["blocks"] = plan.blocks
        self.inputs, self.outputs = (
            {name: port.bound(self.dimensions) for name, port in ports.items()}
            for ports in (self.layout.inputs, self.layout.outputs)
        )


class FusedEngine(DraftingEngine):
    def __init__(self, folder: ModelFolder, settings: EngineSettings) -> None:
        sizes = FusedSizes(folder, settings)
        self.capacity = capacity = sizes.capacity
        self._model, self.usual_rows = sizes.layout.architecture, sizes.usual_rows
        self.hidden_width, self.draft_keeps_keys = self._model.hidden, not settings.assistant
        mapped = {WEIGHTS_FILE: map_weights(folder, sizes.layout)}
        if settings.assistant and sizes.layout.assistant:
            mapped[ASSISTANT_WEIGHTS] = map_weights(settings.assistant, sizes.layout.assistant)
        self._weights = {name: np.frombuffer(each, np.uint8) for name, each in mapped.items()}  # outlive the session
        self._session = self._open_session(folder, sizes, settings)
        self._counting = np.arange(max(capacity.sequence_length, capacity.rows), dtype=np.int32)
        model = sizes.layout.architecture
        is_long = capacity.sequence_length > model.max_positions
        arithmetic = f"{native.kernel_name()} {sizes.cache_precision}{' long' * is_long}"
        self._cache = self.contents = cache = FusedCache(sizes.cache, arithmetic)
        self.pool = cache.pool
        self._buffers = {"cache": cache.memory, "updated_cache": cache.memory}
        self._buffers |= {"places": cache.places, "committed": cache.committed, "page_table": cache.page_table}
        if model.long_frequencies and (short := model.attention(0).rotary):
            self._buffers["frequencies"] = np.array(
                model.long_frequencies if is_long else short.frequencies, np.float32
            )
        for name, port in {**sizes.inputs, **sizes.outputs}.items():
            if name not in self._buffers:
                self._buffers[name] = np.zeros(port.shape, port.dtype)
        self._counts = {name: buffer for name, buffer in self._buffers.items() if name.startswith("live_")}
        self._binding = self._session.io_binding()
        for bind, ports in (self._binding.bind_input, sizes.inputs), (self._binding.bind_output, sizes.outputs):
            for name in ports:
                array = self._buffers[name]
                bind(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)

    def _open_session(self, folder: ModelFolder, sizes: FusedSizes, settings: EngineSettings) -> ort.InferenceSession:
        native.kernel_name()  # refuses a bad STILLSHAPE_ISA by name
        graph = read_graph(folder, sizes.layout)
        options = ort.SessionOptions()
        options.intra_op_num_threads = settings.threads
        if settings.spin_microseconds is not None:
            options.add_session_config_entry("session.intra_op.spin_duration_us", str(settings.spin_microseconds))
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4  # faults reach the user as exceptions
        options.register_custom_ops_library(kernel_library.library_path())
        for name, size in sizes.dimensions.items():
            options.add_free_dimension_override_by_name(name, size)
        options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
        files = list(self._weights.values())
        options.add_external_initializers_from_files_in_memory([*self._weights], files, [each.nbytes for each in files])
        try:
            return ort.InferenceSession(graph, options, providers=PROVIDERS, enable_fallback=False)
        except Exception as error:  # ONNX Runtime's exceptions share no base class
            raise StillshapeError(f"ONNX Runtime cannot load {folder.path}: {error}") from None

    def step(self, segments: Sequence[Segment]) -> Floats:
        return self._step(segments, None)

    def step_for(self, segments: Sequence[Segment], panels: Array | None) -> Floats:
        return self.step(segments) if panels is None else self._step(segments, panels)

    def _step(self, segments: Sequence[Segment], panels: Array | None) -> Floats:
        buffers, (rows, chosen) = self._buffers, self._load(segments, "logits", panels)
        self._counts["live_rows"][0], self._counts["live_logit_rows"][0] = rows, chosen
        hidden = self._ask_for_hidden(segments) if "hidden" in buffers else None
        self._cache.begin(segments)
        self._run()
        self._cache.finish(segments)
        self.outputs = {"logits": buffers["logits"][:chosen]}
        if hidden is not None:
            self.outputs["hidden"] = buffers["hidden"][hidden]
        return self.outputs["logits"]

    def draft(self, segments: Sequence[Segment], hidden: Floats, panels: Array | None) -> Mapping[str, Floats]:
        rows, chosen = self._load(segments, "draft_logits", panels)
        self._counts["live_draft_rows"][0], self._counts["live_draft_logit_rows"][0] = rows, chosen
        self._buffers["given_hidden"][:rows] = hidden
        self._run()
        return {name: self._buffers[f"draft_{name}"][:chosen] for name in ("logits", "hidden")}

    def _load(self, segments: Sequence[Segment], logits: str, panels: Array | None) -> tuple[int, int]:
        """Fills in the rows, and leaves no step live. Returns how many rows there are, and how many want logits."""
        buffers, rows, chosen = self._buffers, 0, 0
        for slot, start, token_ids, wanted, *_ in segments:
            end = rows + len(token_ids)
            buffers["input_ids"][rows:end] = token_ids
            buffers["positions"][rows:end] = self._counting[start : start + end - rows]
            buffers["slots"][rows:end] = slot
            buffers["logit_indices"][chosen : chosen + wanted] = self._counting[end - wanted : end]
            rows, chosen = end, chosen + wanted
        for count in self._counts.values():
            count[0] = 0
        if panels is not None:
            panels = panels[panels < len(buffers["panels"])]  # a draft's vocabulary may be padded less
            buffers["panels"][: len(panels)], buffers["live_panels"][0] = panels, len(panels)
            buffers[logits][:chosen] = -np.inf
        return rows, chosen

    def _ask_for_hidden(self, segments: Sequence[Segment]) -> list[int] | None:
        """The rows that need either output go through the last steps. Returns which of those want hidden states."""
        outputs: list[int] = []
        logits, hidden, end = outputs.copy(), outputs.copy(), 0
        for segment in segments:
            end += len(segment.token_ids)
            outputs += range(end - max(segment.logit_rows, segment.hidden_rows), end)
            logits += range(len(outputs) - segment.logit_rows, len(outputs))
            hidden += range(len(outputs) - segment.hidden_rows, len(outputs))
        self._buffers["output_indices"][: len(outputs)], self._buffers["logit_indices"][: len(logits)] = outputs, logits
        self._counts["live_output_rows"][0], self._counts["live_hidden_rows"][0] = (
            len(outputs),
            hidden[-1] + 1 if hidden else 0,
        )
        return hidden or None

    def _run(self) -> None:
        try:
            self._session.run_with_iobinding(self._binding)
        except Exception as error:
            raise StillshapeError(f"The model failed to run: {error}") from None

    def resume_point(self, slot: int, length: int) -> int:
        return self._cache.resume_point(slot, length)

    def save_checkpoint(self, slot: int, checkpoint: StateCheckpoint) -> None:
        self._cache.save_checkpoint(slot, checkpoint)

    def copy_prefix(self, source: int, target: int, length: int) -> None:
        self._cache.copy_prefix(source, target, length)

    def close(self) -> None:
        for name in "_binding", "_session", "_weights":  # on Windows a mapped file could not be replaced
            vars(self).pop(name, None)
