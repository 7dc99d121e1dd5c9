"""From the `draft_model` argument to a drafter."""

from stillshape.errors import StillshapeError
from stillshape.folder import ModelFolder
from stillshape.graph_tools.source import ModelPath
from stillshape.pipelines.drafts.draft_model import DraftModel
from stillshape.pipelines.drafts.drafter import Drafter
from stillshape.pipelines.drafts.proposer import Proposer
from stillshape.pipelines.engines import DEFAULT_ENGINE, open_engine
from stillshape.pipelines.engines.protocol import Capacity, EngineSettings
from stillshape.pipelines.opening.held_folder import HeldFolder
from stillshape.pipelines.opening.loading import find_folder, within_memory
from stillshape.pipelines.text.tokenizer import Tokenizer

_PRECISION = "int4"  # of a checkpoint. It guesses a little worse than int8, in little more than half the time
# Each engine has its own threads. They spin long enough to bridge the gap between its steps, and then free the cores.
MAIN_SPIN_MICROSECONDS, _DRAFT_SPIN_MICROSECONDS = 2000, 300


def find_draft(draft_model: ModelPath) -> ModelFolder:
    try:
        return find_folder(draft_model, DEFAULT_ENGINE, None, checkpoint_precision=_PRECISION)
    except StillshapeError as error:
        raise StillshapeError(f"The draft model cannot be used. {error}") from None


def check_draft(draft: ModelFolder, folder: ModelFolder, tokenizer: Tokenizer) -> None:
    if folder.manifest.form != "fused":
        raise StillshapeError(
            f"A draft model needs the main model in the fused form, and this is the {folder.manifest.form} form, "
            "whose text could change with drafts. Give the original checkpoint, on the onnxruntime engine."
        )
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


def open_drafter(draft: HeldFolder, main: HeldFolder, threads: int, capacity: Capacity) -> Drafter:
    """`capacity` is the main model's. A draft with a shorter limit, or less memory, stops guessing there."""
    manifest = draft.folder.manifest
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
    return Drafter(capacity, Proposer(DraftModel(engine, manifest.vocabulary, main.folder.manifest.vocabulary)))
