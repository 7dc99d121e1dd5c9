"""Models on the Hugging Face hub. The network is used only for what this machine does not have yet."""

import contextlib
import fnmatch
import functools
import glob
import json
import re
import time
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants

from stillshape import cache
from stillshape.errors import StillshapeError
from stillshape.files import read_json
from stillshape.folder import GENERATION_CONFIG_FILE, list_files
from stillshape.graph_tools import gguf_names
from stillshape.graph_tools.sentence_files import (
    MODEL_SETTINGS_FILE,
    MODULES_FILE,
    TEXT_SETTINGS_FILES,
    module_files,
    read_task,
)
from stillshape.graph_tools.source_files import (
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    DECODER_FILES,
    ONNX_FOLDERS,
    SMALL_FILES,
    TEKKEN_FILE,
    WEIGHT_FILES,
    Outline,
    holds_only_gguf,
    shard_names,
)

_COMMIT = re.compile(r"[0-9a-f]{40}")
_SLOW_FAILURE_SECONDS, _QUIET_SECONDS = 5, 24 * 3600
_TO_COMPLETE = "Try again when the hub can be reached."
_CONFIGS = ("config.json", "genai_config.json")
# What tokenizer_config.json leaves out may be in a file of its own.
_FILES_FOR_FIELDS = {"chat_template": "chat_template.jinja", "eos_token": "special_tokens_map.json"}
_GRAPHS = [Path(place, name).as_posix() for place in ONNX_FOLDERS for name in DECODER_FILES]


class HubSource:
    """One commit of a repository. The hub's list of its files is kept, so that a partial download can be told."""

    def __init__(self, repository: str, revision: str, tag: str | None = None) -> None:
        """`tag` chooses one of its GGUF files."""
        self.name = f"{repository}:{tag.upper()}" if tag else repository
        self._repository, self._revision, self._tag = repository, revision, tag
        self._local = Path(constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"

    def identity(self) -> str:
        if gguf := self._choose_gguf(self.file_names()):
            return f"{self._commit}:{gguf}"
        if self._listing is not None:
            return self._commit
        return json.dumps([self._commit, list_files(self._snapshot)])  # so that it changes if more files arrive

    def file_names(self) -> list[str]:
        return list_files(self._snapshot) if self._listing is None else self._listing

    def local_paths(self) -> list[Path]:
        return []

    def outline(self) -> Outline:
        if gguf := self._choose_gguf(files := self.file_names()):
            return Outline(self._snapshot / gguf, True, False)
        if self._listing is None:
            self._refuse_gaps(files)
        self._download([name for name in _small_files(files) if name in files])
        return Outline(self._snapshot, any(name in files for name in WEIGHT_FILES), any(g in files for g in _GRAPHS))

    def fetch(self, *, onnx: bool = False) -> Path:
        folder = self.outline().folder
        if self._listing is not None:
            self._download(self._weight_files(self._snapshot, self._listing, onnx))
            cache.remember(["commit", self._repository, self._revision], self._commit)
            cache.remember(["downloaded", self._repository, self._commit], "yes")
        return folder

    @property
    def _snapshot(self) -> Path:
        return self._local / "snapshots" / self._commit

    @functools.cached_property
    def _commit(self) -> str:
        """The hub cache's view comes first, so that `hf download` updates a model. Ours outlives that cache.

        Any library may have left that view, long ago and for one file. So it counts only for a commit that we have
        downloaded, or when the hub cannot be asked.
        """
        if _COMMIT.fullmatch(self._revision):
            return self._revision
        known = [
            commit
            for commit in (self._read_ref(), cache.recall(["commit", self._repository, self._revision]))
            if commit
        ]
        if known and self._was_downloaded(known[0]):
            return known[0]
        usable = [each for each in known if self._was_downloaded(each) or self._has_weights(each)]
        try:
            commit, files = self._ask_hub(self._revision, can_do_without=bool(usable))
            if commit != self._read_ref():
                commit = self._move_ref(files) or commit
        except StillshapeError:
            if usable:
                return usable[0]
            raise
        return commit

    @functools.cached_property
    def _listing(self) -> list[str] | None:
        """The commit's files. None if nothing can tell them, and another library has downloaded the weights."""
        if noted := cache.recall(["files", self._repository, self._commit]):
            return list(json.loads(noted))
        try:
            return self._ask_hub(self._commit, can_do_without=self._has_weights(self._commit))[1]
        except StillshapeError:
            if self._has_weights(self._commit):
                return self._clients_listing()
            raise

    def _clients_listing(self) -> list[str] | None:
        """Newer hub clients keep the list of a commit's files when they download a snapshot."""
        read = getattr(huggingface_hub, "get_cached_repo_tree", None)
        with contextlib.suppress(Exception):  # it has none; the exception's class is as new as the function
            return [file.path for file in read(self._repository, revision=self._commit)] if read else None
        return None

    def _move_ref(self, files: list[str]) -> str | None:
        """Asking for a file by name moves the cache's view. Its commit counts: a mirror's summary may name another."""
        if small := next((name for name in ("config.json", ".gitattributes") if name in files), None):
            with self._explained():
                return Path(
                    huggingface_hub.hf_hub_download(self._repository, small, revision=self._revision)
                ).parent.name
        return None

    def _read_ref(self) -> str | None:
        with contextlib.suppress(OSError):
            return (self._local / "refs" / self._revision).read_text().strip()
        return None

    def _was_downloaded(self, commit: str) -> bool:
        return cache.recall(["downloaded", self._repository, commit]) is not None

    def _has_weights(self, commit: str) -> bool:
        snapshot = self._local / "snapshots" / commit
        try:
            weights = self._weight_files(snapshot, list_files(snapshot), onnx=False)
        except StillshapeError:  # the GGUF file that is wanted is not here
            return False
        return bool(weights) and all((snapshot / name).exists() for name in weights)

    def _choose_gguf(self, files: list[str]) -> str | None:
        wanted = self._tag or holds_only_gguf(files)
        return gguf_names.choose_model(files, self._tag, self._repository, ":") if wanted else None

    def _weight_files(self, snapshot: Path, files: list[str], onnx: bool) -> list[str]:
        if gguf := self._choose_gguf(files):
            return [*gguf_names.part_names(gguf), *filter(None, [gguf_names.head_name(gguf, files)])]
        adapter = [name for name in ADAPTER_FILES if name in files and ADAPTER_CONFIG in files]
        return _model_files(snapshot, files, onnx) + adapter[:1]

    def _ask_hub(self, revision: str, *, can_do_without: bool) -> tuple[str, list[str]]:
        """Behind a firewall that drops packets, a model that is here already waits for the hub only once a day."""
        began = time.time()
        if can_do_without and began < float(cache.recall(["hub silent until", constants.ENDPOINT]) or 0):
            raise StillshapeError("The Hugging Face hub did not answer when it was last asked.")
        try:
            with self._explained():
                info = huggingface_hub.model_info(self._repository, revision=revision, timeout=30)
        except StillshapeError:
            if time.time() - began > _SLOW_FAILURE_SECONDS:
                cache.remember(["hub silent until", constants.ENDPOINT], str(began + _QUIET_SECONDS))
            raise
        commit, files = str(info.sha), [sibling.rfilename for sibling in info.siblings or []]
        cache.remember(["files", self._repository, commit], json.dumps(files))
        return commit, files

    def _download(self, names: list[str]) -> None:
        def missing() -> list[str]:
            return [name for name in names if not (self._snapshot / name).exists()]

        if wanted := missing():
            with self._explained(f"Cannot get {wanted[0]} of {self.name}:", f" {_TO_COMPLETE}"):
                patterns = list(map(glob.escape, wanted))
                huggingface_hub.snapshot_download(self._repository, revision=self._commit, allow_patterns=patterns)
        if wanted := missing():  # with no network, the client returns whatever it has
            raise StillshapeError(f"Cannot get {wanted[0]} of {self.name} from the Hugging Face hub. {_TO_COMPLETE}")

    def _refuse_gaps(self, files: list[str]) -> None:
        """With no list of the commit's files, each that shapes the text must be here, or on record as not existing."""
        home = _config_folder(files)
        here = {name for name in SMALL_FILES if (self._snapshot / home / name).exists()}
        absent = list_files(self._local / ".no_exist" / self._commit / home)
        needed = ["tokenizer_config.json", "tokenizer.json"]
        if read_task(self._snapshot) != "generate":
            needed += [MODULES_FILE, *([MODEL_SETTINGS_FILE, TEXT_SETTINGS_FILES[0]] if MODULES_FILE in here else [])]
        elif "genai_config.json" not in here:
            needed += [GENERATION_CONFIG_FILE, *([] if ADAPTER_CONFIG in here else ["config.json"])]
        settings = read_json(self._snapshot / home / "tokenizer_config.json", optional=True)
        if settings and MODULES_FILE not in needed:
            needed += [name for field, name in _FILES_FOR_FIELDS.items() if not settings.get(field)]
        if "tokenizer.json" in absent and here & {"vocab.json", "merges.txt"}:
            needed += ["vocab.json", "merges.txt", "added_tokens.json"]
        if gaps := [name for name in needed if name not in here and name not in absent]:
            raise StillshapeError(
                f"This machine's copy of {self.name} may be incomplete: it has no {' or '.join(gaps)}, and the hub "
                f"cannot be asked whether it should. Run `hf download {self._repository}` where the hub can be "
                f"reached. If the model has no such file, give its folder instead: {self._snapshot}"
            )

    @contextlib.contextmanager
    def _explained(self, opening: str = "", remedy: str = "") -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.GatedRepoError:
            raise StillshapeError(
                f"{self.name} is gated. Accept its terms on huggingface.co, then run `hf auth login` or set HF_TOKEN."
            ) from None
        except errors.RevisionNotFoundError:
            raise StillshapeError(f"{self.name} has no revision {self._revision!r}.") from None
        except Exception as error:  # the hub client's transport, and so its exceptions, differ between versions
            status = getattr(getattr(error, "response", None), "status_code", None)
            if not opening and (status in (401, 403, 404) or isinstance(error, errors.HFValidationError)):
                cause = "the Hugging Face hub has no such model that you may read. Check the spelling and your token"
            else:
                cause = f"it could not be downloaded from the Hugging Face hub ({str(error).partition(chr(10))[0]})"
            opening = opening or f"Model not found: {self.name} is not a folder here, and"
            raise StillshapeError(f"{opening} {cause}.{remedy}") from None


def _config_folder(files: list[str]) -> str:
    """Where a repository keeps its config and its tokenizer: at its top, or else beside its ONNX graph."""
    homes = (place for place in ONNX_FOLDERS for name in _CONFIGS if Path(place, name).as_posix() in files)
    return next(homes, "")


def _small_files(files: list[str]) -> list[str]:
    names = [name for name in SMALL_FILES if name != TEKKEN_FILE or "tokenizer.json" not in files]
    return [*names, *(Path(_config_folder(files), name).as_posix() for name in names)]


def _module_files(snapshot: Path, files: list[str]) -> list[str]:
    """Of sentence-transformers' modules, with their weights in one format."""
    names = [name for name in module_files(snapshot) if name in files]
    return [name for name in names if not (name.endswith(".bin") and f"{Path(name).parent}/{WEIGHT_FILES[0]}" in names)]


def _model_files(snapshot: Path, files: list[str], onnx: bool) -> list[str]:
    """Those of the first checkpoint format that a repository has, or else of its first ONNX decoder."""
    for name in () if onnx else WEIGHT_FILES:
        if name in files:
            return [
                *(shard_names(snapshot / name) if name.endswith(".json") else [name]),
                *_module_files(snapshot, files),
            ]
    for graph in _GRAPHS:
        if graph in files:
            beside = f"{graph.removesuffix('.onnx')}.data"  # as SparseML names it
            return [graph, *(name for name in files if fnmatch.fnmatch(name, f"{graph}[._]data*") or name == beside)]
    return []
