"""Keeping a model's weights for as long as its pipeline is open, whatever happens to its folder."""

import contextlib
import dataclasses
import hashlib
import os
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path

from stillshape import cache, system
from stillshape.console import notice
from stillshape.errors import StillshapeError
from stillshape.folder import ModelFolder, open_folder

_READ_BYTES = 1 << 22


class HeldFolder:
    """An open file keeps its content when a new export takes its name, or when it is deleted."""

    def __init__(self, folder: ModelFolder) -> None:
        self.folder = folder
        self.overwritten: str | None = None  # a file that was found changed
        self._descriptors: dict[str, int] = {}
        self.close = weakref.finalize(self, _close_all, self._descriptors.values())
        for name in folder.manifest.weight_files:
            try:
                self._descriptors[name] = system.open_to_read(folder.require(name))
            except OSError as error:
                raise StillshapeError(f"Cannot read {folder.path / name}: {error.strerror}.") from None
        self._stamps = {name: _stamp(descriptor) for name, descriptor in self._descriptors.items()}
        self.bytes = sum(size for size, _ in self._stamps.values())
        if open_folder(folder.path) != folder:
            raise self._replaced()

    @contextlib.contextmanager
    def opened(self) -> Iterator[ModelFolder]:
        """A folder with the held weights, for an engine to open: the original, or a copy if that has gone."""
        self.require_unchanged()
        if self._is_in_place():
            yield self.folder
            self.require_in_place()
        else:
            yield dataclasses.replace(self.folder, path=self._copy_to_cache())

    def require_in_place(self) -> None:
        """Call after reading the folder by its path: all that was read then belongs to the held weights."""
        if not self._is_in_place():
            raise self._replaced()

    def require_unchanged(self) -> None:
        """Writing into a held file changes the mapped weights too. This is cheap enough to ask before every step."""
        for name, descriptor in self._descriptors.items():
            if not self.overwritten and (stamp := _stamp(descriptor)) != self._stamps[name]:
                self._stamps[name] = stamp
                if self._digest(name) != self.folder.manifest.checksums.get(name):  # or it was only touched
                    self.overwritten = name
        if self.overwritten:
            raise StillshapeError(
                f"{self.folder.path / self.overwritten} was overwritten while in use, so the model must be opened "
                "again. To replace a model that is running, export over it, or move a new folder into its place."
            )

    def _is_in_place(self) -> bool:
        try:
            return all(
                os.path.samestat(os.fstat(descriptor), (self.folder.path / name).stat())
                for name, descriptor in self._descriptors.items()
            )
        except OSError:
            return False

    def _copy_to_cache(self) -> Path:
        """Every process that holds these weights shares the one copy."""
        source = self.folder.manifest.source

        def copy(entry: Path) -> None:
            notice(f"{self.folder.path} is no longer the model in use, so that is being copied to the cache")
            for name in self._descriptors:
                (entry / name).parent.mkdir(parents=True, exist_ok=True)
                with (entry / name).open("wb") as file:
                    file.writelines(self._read(name))

        return cache.cached(f"{source}-copy", {name: self._digest(name) for name in self._descriptors}, copy)

    def _digest(self, name: str) -> str:
        digest = hashlib.sha256()
        for piece in self._read(name):
            digest.update(piece)
        return digest.hexdigest()

    def _read(self, name: str) -> Iterator[bytes]:
        offset = 0
        while piece := system.read_at(self._descriptors[name], _READ_BYTES, offset):
            offset += len(piece)
            yield piece

    def _replaced(self) -> StillshapeError:
        return StillshapeError(f"{self.folder.path} was replaced while it was being opened. Open it again.")


def _stamp(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns


def _close_all(descriptors: Iterable[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
