"""Telling GGUF files apart by their names: the parts of a split file, and the one that a tag such as Q4_K_M means."""

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from stillshape.errors import StillshapeError
from stillshape.files import read_bytes

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_TAG = re.compile(r"[-._]((?:[IT]?Q\d|B?F\d\d|MXFP4)\w*)$", re.IGNORECASE)
# An image encoder, statistics, and kinds of draft.
_COMPANIONS = re.compile(r"mmproj|imatrix|(^|/)(mtp|dflash|eagle3|dspark)-", re.IGNORECASE)


def is_gguf(path: Path) -> bool:
    """By its name, or else by its content, since Ollama names a file by its hash."""
    if path.suffix.lower() == ".gguf":
        return not os.path.isdir(path)
    return os.path.isfile(path) and read_bytes(path, 4) == b"GGUF"


def part_names(name: str) -> list[str]:
    """Of the whole model, in order, from any one of them."""
    part = _PART.search(name)
    if part is None:
        return [name]
    return [_PART.sub(f"-{number:05}-of-{part[2]}", name) for number in range(1, max(int(part[2]), 1) + 1)]


def list_models(files: Iterable[str]) -> list[str]:
    """The first file of each. One that is there both whole and split counts once."""
    found = {part_names(name)[0] for name in files if name.lower().endswith(".gguf") and not _COMPANIONS.search(name)}
    whole = {stem(Path(name).name).lower() for name in found if not _PART.search(name)}
    return sorted(name for name in found if not (_PART.search(name) and stem(Path(name).name).lower() in whole))


def choose_model(files: Collection[str], tag: str | None, place: str, separator: str) -> str:
    """The first file of the one model that `tag` names. `place` + `separator` + a choice is what a user would type."""
    if tag and tag in files and _PART.search(tag):
        return part_names(tag)[0]
    if not (models := list_models(files)):
        others = [name for name in files if name.lower().endswith(".gguf")]
        but = f" that is a model. {others[0]} only goes with one" if others else ""
        raise StillshapeError(f"{place} has no GGUF file{but}.")
    ending = re.compile(rf"(^|[-._/]){re.escape(stem(tag or ''))}$", re.IGNORECASE)
    chosen = [name for name in models if tag is None or ending.search(stem(name))]
    if len(chosen) == 1:
        return chosen[0]
    choices = chosen or models
    tags = [match[1] if (match := _TAG.search(stem(name))) else name for name in choices]
    shown = tags if separator == ":" and len(set(tags)) == len(tags) else choices
    problem = "has several GGUF files" if chosen else "has no GGUF file"
    raise StillshapeError(
        f"{place} {problem}{f' for {tag}' if tag else ''}. Choose one, as in {place}{separator}{shown[0]}: "
        f"{', '.join(shown)}."
    )


def head_name(model: str, files: Iterable[str]) -> str | None:
    """The `mtp-` file in a model's folder that has its name. One of the same type comes first."""

    def untagged(name: str) -> str:
        return _TAG.sub("", stem(name)).lower().removesuffix("-ud")

    folder, slash, own = model.rpartition("/")
    wanted = f"{folder}{slash}mtp-{own}"
    found = [name for name in files if name.lower().endswith(".gguf") and untagged(name) == untagged(wanted)]
    return max(found, key=lambda name: (stem(name) == stem(wanted), name), default=None)


def head_file(model: Path) -> Path | None:
    name = head_name(model.name, (path.name for path in model.parent.glob("mtp-*") if path.is_file()))
    return model.with_name(name) if name else None


def stem(name: str) -> str:
    """Without the suffix and the part's number."""
    return re.sub(r"\.gguf$", "", _PART.sub("", name), flags=re.IGNORECASE)
