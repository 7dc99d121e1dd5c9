"""Finding what a user has changed in a model folder, so that replacing or removing the folder loses none of it."""

import filecmp
import itertools
import os
import shutil
from pathlib import Path

from stillshape.files import read_json, sha256_of
from stillshape.folder import FUSED_GRAPH_FILE, MANIFEST_FILE, ModelFolder, list_files, manifest_checksum
from stillshape.privacy import OWNER_ONLY

# The rest of a manifest describes the weights, and is of no use without them.
_MANIFEST_SETTINGS = ("source", "max_positions", "sequence_length", "end_token_ids")


def added_files(folder: ModelFolder) -> list[str]:
    return sorted(set(list_files(folder.path)) - set(folder.manifest.files))


def edited_files(folder: ModelFolder) -> list[str]:
    """Those that are known to be. It reads no weights, and a deleted file is no edit."""
    recorded = folder.manifest.editable_checksums
    return [name for name in list_files(folder.path) if name in recorded and _checksum(folder, name) != recorded[name]]


def possibly_edited_files(old: ModelFolder, new: ModelFolder) -> list[str]:
    """Those that `new` would replace, of which an edit can be neither shown nor ruled out.

    A weights file that differs from its checksum may only be damaged, and release 0.1 kept no checksum of the others.
    """
    known = dict(old.manifest.checksums)
    if isinstance(graph := old.manifest.details.get("graph"), dict):
        known[FUSED_GRAPH_FILE] = str(graph.get("checksum"))

    def is_safe_to_replace(name: str) -> bool:
        if name == MANIFEST_FILE:
            return all(getattr(old.manifest, field) == getattr(new.manifest, field) for field in _MANIFEST_SETTINGS)
        if name in known:
            return _checksum(old, name) == known[name]
        before, after = old.path / name, new.path / name
        return before.is_file() and after.is_file() and filecmp.cmp(before, after, shallow=False)

    unchecked = (name for name in list_files(old.path) if name not in old.manifest.editable_checksums)
    return [name for name in unchecked if not is_safe_to_replace(name)]


def files_changed_in_place(folder: ModelFolder) -> list[str]:
    """Of a folder that stays where it was written, as in the cache. There, dates serve where checksums are lacking."""
    written = (folder.path / MANIFEST_FILE).stat().st_mtime_ns  # last of all
    unchecked = set(files_besides_weights(folder.path)) - set(folder.manifest.editable_checksums)
    newer = [name for name in unchecked if (folder.path / name).lstat().st_mtime_ns > written]
    return sorted({*added_files(folder), *edited_files(folder), *newer})


def files_besides_weights(path: Path) -> list[str]:
    return [name for name in list_files(path) if not name.endswith(".bin")]


def set_aside(folder: Path, names: list[str], target: Path) -> Path:
    """Copies the files into a new folder: `target`, with a number after it if that name is taken."""
    numbered = (target.with_name(f"{target.name}-{number}") for number in itertools.count(2))
    kept = next(path for path in itertools.chain([target], numbered) if not os.path.lexists(path))
    kept.mkdir(OWNER_ONLY, parents=True)
    for name in names:
        (kept / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(folder / name, kept / name, follow_symlinks=False)
    return kept


def _checksum(folder: ModelFolder, name: str) -> str | None:
    if not (path := folder.path / name).is_file():
        return None
    return manifest_checksum(read_json(path)) if name == MANIFEST_FILE else sha256_of(path)
