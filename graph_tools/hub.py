"""Models on the Hugging Face hub. The network is used only for what this machine does not have yet."""

import contextlib
import fnmatch
import re
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants

from stillshape import cache
from stillshape.errors import StillshapeError
from stillshape.files import read_json
from stillshape.graph_tools.source import DECODER_FILES, ONNX_FOLDERS, WEIGHT_FILES

_COMMIT = re.compile(r"[0-9a-f]{40}")
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
]
# The first group that a repository has is the one downloaded.
_WEIGHT_GROUPS = [
    ["model.safetensors"],
    ["model.safetensors.index.json", "model-*.safetensors"],
    ["pytorch_model.bin"],
    ["pytorch_model.bin.index.json", "pytorch_model-*.bin"],
]
_ONNX_GROUPS = [
    [graph, f"{graph}_data*", f"{graph}.data", "onnx/config.json"]
    for graph in (Path(place, name).as_posix() for place in ONNX_FOLDERS for name in DECODER_FILES)
]


class HubSource:
    def __init__(self, repository: str, revision: str) -> None:
        self.name = repository
        self._revision = revision
        self._local = Path(constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"

    def identity(self) -> str:
        return self._known_commit() or self.fetch().name

    def fetch(self, *, onnx: bool = False) -> Path:
        commit = self._known_commit()
        note = "downloaded onnx" if onnx else "downloaded"
        if commit and cache.recall([note, self.name, commit]) and _has_weights(self._snapshot(commit), onnx):
            return self._snapshot(commit)
        try:
            with self._explained():
                folder = self._download(commit, _ONNX_GROUPS if onnx else _WEIGHT_GROUPS + _ONNX_GROUPS)
        except StillshapeError:
            if commit and _has_weights(self._snapshot(commit), onnx):
                return self._snapshot(commit)  # offline, but another library has downloaded it
            raise
        cache.remember(["commit", self.name, self._revision], folder.name)
        cache.remember([note, self.name, folder.name], "yes")
        return folder

    def _snapshot(self, commit: str) -> Path:
        return self._local / "snapshots" / commit

    def _known_commit(self) -> str | None:
        """The hub cache's view comes first, so that `hf download` updates a model. Ours outlives that cache."""
        if _COMMIT.fullmatch(self._revision):
            return self._revision
        with contextlib.suppress(OSError):
            return (self._local / "refs" / self._revision).read_text().strip()
        return cache.recall(["commit", self.name, self._revision])

    def _download(self, commit: str | None, groups: list[list[str]]) -> Path:
        revision = commit or self._revision
        info = huggingface_hub.model_info(self.name, revision=revision, timeout=30)
        files = [sibling.rfilename for sibling in info.siblings or []]
        if "config.json" not in files and any(name.endswith(".gguf") for name in files):
            raise StillshapeError(f"{self.name} holds GGUF files, which are not supported. Give the original model.")
        weights = next((group for group in groups if fnmatch.filter(files, group[0])), [])
        folder = huggingface_hub.snapshot_download(self.name, revision=revision, allow_patterns=_SMALL_FILES + weights)
        return Path(str(folder))

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except StillshapeError:
            raise
        except errors.GatedRepoError:
            raise StillshapeError(
                f"{self.name} is gated. Accept its terms on huggingface.co, then run `hf auth login` or set HF_TOKEN."
            ) from None
        except errors.RevisionNotFoundError:
            raise StillshapeError(f"{self.name} has no revision {self._revision!r}.") from None
        except Exception as error:  # the hub client's transport, and so its exceptions, differ between versions
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
                cause = "the Hugging Face hub has no such model that you may read. Check the spelling and your token"
            else:
                cause = f"it could not be downloaded from the Hugging Face hub ({str(error).partition(chr(10))[0]})"
            raise StillshapeError(f"Model not found: {self.name} is not a folder here, and {cause}.") from None


def _has_weights(snapshot: Path, onnx: bool) -> bool:
    for name in () if onnx else WEIGHT_FILES:
        if (snapshot / name).exists():
            shards = read_json(snapshot / name).get("weight_map", {}).values() if name.endswith(".json") else []
            return all((snapshot / needed).exists() for needed in ("config.json", *shards))
    return any((snapshot / group[0]).exists() for group in _ONNX_GROUPS)
