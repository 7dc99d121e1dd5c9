"""What the figures were measured on."""

import platform
import re
from pathlib import Path

VECTOR_FEATURES = ("avx2", "avx_vnni", "avx512f", "avx512_vnni", "amx_int8", "asimddp", "i8mm")


def _cpuinfo(field: str) -> str:
    path = Path("/proc/cpuinfo")
    found = re.search(rf"^{field}\s*: (.*)$", path.read_text() if path.exists() else "", re.MULTILINE)
    return found[1] if found else ""


def vector_features() -> list[str]:
    flags = _cpuinfo("(?:flags|Features)").split()
    return [feature for feature in VECTOR_FEATURES if feature in flags]


def cpu() -> str:
    name = _cpuinfo("model name") or platform.processor() or platform.machine()
    family = [f"family {_cpuinfo('cpu family')} model {_cpuinfo('model')}"] if _cpuinfo("cpu family") else []
    return f"{name} ({', '.join(family + vector_features()) or platform.system()})"


def conditions(threads: int, rounds: int | None = None) -> str:
    """The line above a table."""
    return f"With {threads} threads on {cpu()}{f', rounds: {rounds}' if rounds else ''}."
