"""Deciding how many cache slots fit."""

from stillshape.console import format_bytes
from stillshape.errors import StillshapeError
from stillshape.pipelines.engines.protocol import EngineSettings
from stillshape.resources import usable_memory

_MOST_DEFAULT_SLOTS = 8


def plan_slots(settings: EngineSettings, slot_bytes: int, weights_bytes: int) -> int:
    """The slots asked for, if they fit. By default up to 8, within half of the memory that the weights leave."""
    memory = usable_memory() - settings.memory_taken
    spare = memory - weights_bytes
    slots = settings.slots or max(1, min(_MOST_DEFAULT_SLOTS, spare // 2 // slot_bytes))
    if slots * slot_bytes > spare:
        raise StillshapeError(
            f"This does not fit in memory: {slots} slots of sequence_length {settings.sequence_length} need "
            f"{format_bytes(slots * slot_bytes)} of cache beside {format_bytes(weights_bytes)} of weights, and this "
            f"process may use {format_bytes(max(memory, 0))}{' more' if settings.memory_taken else ''}. "
            "Lower sequence_length, slots or the precision."
        )
    return slots
