"""From the `draft_model` argument, or a model's own prediction head, to a drafter."""

from typing import cast

from stillshape.console import notice
from stillshape.errors import StillshapeError
from stillshape.folder import ModelFolder
from stillshape.graph_tools.fused.layout import FusedLayout
from stillshape.graph_tools.gguf_names import head_file
from stillshape.graph_tools.source import ModelPath, find_source
from stillshape.graph_tools.source_kinds import is_assistant
from stillshape.patches.gemma4_assistant import seat_assistant
from stillshape.patches.wiring import head_matrix
from stillshape.pipelines.drafts.draft_model import DraftModel
from stillshape.pipelines.drafts.drafter import Drafter
from stillshape.pipelines.drafts.prediction_head import PredictionHead
from stillshape.pipelines.drafts.proposer import Proposer
from stillshape.pipelines.engines import DEFAULT_ENGINE, open_engine
from stillshape.pipelines.engines.protocol import DraftingEngine, Engine, EngineSettings
from stillshape.pipelines.opening.held_folder import HeldFolder
from stillshape.pipelines.opening.loading import find_folder, within_memory
from stillshape.pipelines.text.tokenizer import Tokenizer

_PRECISION = "int4"  # of a checkpoint. It guesses a little worse than int8, in little more than half the time
# Each engine has its own threads. They spin long enough to bridge the gap between its steps, and then free the cores.
MAIN_SPIN_MICROSECONDS, _DRAFT_SPIN_MICROSECONDS = 2000, 300


def find_draft(draft_model: ModelPath) -> ModelFolder:
    try:
        precision = "int8" if is_assistant(find_source(draft_model)) else _PRECISION
        return find_folder(draft_model, DEFAULT_ENGINE, None, checkpoint_precision=precision)
    except StillshapeError as error:
        raise StillshapeError(f"The draft model cannot be used. {error}") from None


def find_assistant_beside(model: ModelPath, folder: ModelFolder) -> ModelFolder | None:
    """The `mtp-` file of a Gemma 4 in GGUF is its assistant. The model runs without it, so a faulty one is left out."""
    if folder.manifest.form != "fused" or not FusedLayout.of(folder).architecture.name.startswith("gemma4"):
        return None
    try:
        source = find_source(model)
        if any(name.endswith(".gguf") for name in source.file_names()) and (file := head_file(source.outline().folder)):
            check_draft(draft := find_draft(file), folder, Tokenizer(folder))
            return draft
    except StillshapeError as error:
        notice(f"the assistant is left out. {error}")
    return None


def assists(draft: ModelFolder) -> bool:
    """An assistant runs inside the main model's engine."""
    return draft.manifest.form == "fused" and bool(FusedLayout.of(draft).architecture.assists)


def has_predictor(folder: ModelFolder) -> bool:
    return folder.manifest.form == "fused" and bool(FusedLayout.of(folder).architecture.predictor)


def check_draft(draft: ModelFolder, folder: ModelFolder, tokenizer: Tokenizer) -> None:
    if folder.manifest.form != "fused":
        raise StillshapeError(
            f"A draft model needs the main model in the fused form, and this is the {folder.manifest.form} form, "
            "whose text could change with drafts. Give the original checkpoint, on the onnxruntime engine."
        )
    if assists(draft):
        seat_assistant(FusedLayout.of(draft).architecture, FusedLayout.of(folder).architecture)
    own, wanted = Tokenizer(draft).token_names(), tokenizer.token_names()
    if own and wanted:
        differing = min((token_id for token_id, _ in own.items() ^ wanted.items()), default=None)
        if differing is None:
            return
        names = [repr(each[differing]) if differing in each else "missing" for each in (own, wanted)]
        difference = f"token {differing} is {names[0]} in the draft and {names[1]} in the main model"
    elif draft.manifest.vocabulary != folder.manifest.vocabulary:  # with no tokenizer, only the sizes can be compared
        difference = f"it has {draft.manifest.vocabulary} tokens and the main model {folder.manifest.vocabulary}"
    else:
        return
    raise StillshapeError(
        f"The draft model {draft.manifest.source} has another vocabulary: {difference}. "
        "Choose a smaller model of the same family."
    )


def open_lookup(engine: Engine) -> Drafter:
    return Drafter(engine.capacity)


def open_own_drafter(main: ModelFolder, assistant: ModelFolder | None, engine: Engine) -> Drafter:
    head = PredictionHead(cast(DraftingEngine, engine))
    return Drafter(engine.capacity, Proposer(head, head_cost=_head_cost(assistant or main, main)))


def open_drafter(draft: HeldFolder, main: HeldFolder, threads: int, main_engine: Engine) -> Drafter:
    """A draft with a shorter limit than the main model's, or less memory, stops guessing there."""
    manifest, capacity = draft.folder.manifest, main_engine.capacity
    length = min(capacity.sequence_length, manifest.max_positions)
    taken = main.bytes + capacity.cache_bytes
    settings = EngineSettings(
        length, threads, capacity.slots, spin_microseconds=_DRAFT_SPIN_MICROSECONDS, memory_taken=taken
    )
    try:
        with draft.opened() as folder:
            engine = open_engine(DEFAULT_ENGINE, folder, within_memory(folder, settings))
    except StillshapeError as error:
        raise StillshapeError(f"The draft model cannot be used. {error}") from None
    model = DraftModel(engine, manifest.vocabulary, main.folder.manifest.vocabulary)
    return Drafter(capacity, Proposer(model, head_cost=_head_cost(draft.folder, main.folder)))


def _head_cost(draft: ModelFolder, main: ModelFolder) -> float:
    """In steps of the main model, by their bytes. Only the fused form can read part of its head."""
    if draft.manifest.form != "fused":
        return 0
    layout = FusedLayout.of(draft)
    return layout.tensors[f"{head_matrix(layout.architecture)}.weight"].length / FusedLayout.of(main).bytes_per_token
