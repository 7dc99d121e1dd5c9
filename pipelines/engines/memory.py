"""Deciding how many cache slots fit, where each has room for a whole sequence."""

from stillshape.console import format_bytes
from stillshape.errors import StillshapeError
from stillshape.pipelines.engines.protocol import EngineSettings
from stillshape.resources import usable_memory

MOST_DEFAULT_SLOTS = 8


def plan_slots(settings: EngineSettings, slot_bytes: int, weights_bytes: int) -> int:
    """The slots asked for, if they fit. By default up to 8, within half of the memory that the weights leave."""
    slots = settings.slots or max(1, min(MOST_DEFAULT_SLOTS, spare_memory(settings, weights_bytes) // 2 // slot_bytes))
    require_fit(settings, slots, slots * slot_bytes, weights_bytes)
    return slots


def spare_memory(settings: EngineSettings, weights_bytes: int) -> int:
    return usable_memory() - settings.memory_taken - weights_bytes


def require_fit(settings: EngineSettings, slots: int, cache_bytes: int, weights_bytes: int) -> None:
    if cache_bytes > (spare := spare_memory(settings, weights_bytes)):
        raise StillshapeError(
            f"This does not fit in memory: {slots} slots of sequence_length {settings.sequence_length} need "
            f"{format_bytes(cache_bytes)} of cache beside {format_bytes(weights_bytes)} of weights, and this process "
            f"may use {format_bytes(max(spare + weights_bytes, 0))}{' more' if settings.memory_taken else ''}. "
            "Lower sequence_length, slots or the precision."
        )
