"""OLMo 3: OLMo 2 with windows in three layers of four. Only the others' rotation is scaled."""

import dataclasses

from stillshape.patches import llama, olmo2
from stillshape.patches.config import Config
from stillshape.patches.description import Description
from stillshape.patches.rotary import read_rotary, rope_of_kind
from stillshape.patches.windows import FULL, SLIDING, every_nth_is_full, read_windows

_THETA = 5e5


def describe(config: Config) -> Description:
    config = config.with_defaults(**olmo2.DEFAULTS, sliding_window=4096)
    theta = config.get("rope_theta", _THETA)
    if theta != _THETA and not config.get("rope_parameters"):
        config.refuse(
            "rope_theta", "transformers 4 gives it to all layers, and 5 to some. Give rope_parameters instead"
        )
    plain = llama.read_architecture(rope_of_kind(config, FULL, theta))
    sliding = rope_of_kind(config, SLIDING, _THETA)
    local, limit = read_rotary(sliding, plain.attention(0).head_size, plain.max_positions, partial=False)
    plain = plain.with_windows(read_windows(config, default=every_nth_is_full(config, 4))).with_window_rotary(local)
    return olmo2.describe_with(config, dataclasses.replace(plain, max_positions=limit))
