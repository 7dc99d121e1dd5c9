"""Times a few decode steps of as many slots as each line of input says. See benchmarks/paging.py."""

import random
import sys
import time
from pathlib import Path

from stillshape.folder import open_folder
from stillshape.pipelines.engines.onnxruntime_fused import FusedEngine
from stillshape.pipelines.engines.protocol import EngineSettings, Segment
from stillshape.resources import usable_cores

SLOTS, STEPS = 4, 8

context = int(sys.argv[2])
settings = EngineSettings(context + STEPS, usable_cores(), SLOTS, spin_microseconds=2000)
engine = FusedEngine(open_folder(Path(sys.argv[1])), settings)
if sys.argv[3] == "scattered" and (pool := getattr(engine, "pool", None)):
    for end in range(1, context + STEPS, 16):  # as if the slots had written every token in turns
        for slot in range(SLOTS):
            pool.reserve(slot, 0, end)
for slot in range(SLOTS):
    for start in range(0, context, engine.capacity.rows):
        count = min(engine.capacity.rows, context - start)
        engine.step([Segment(slot, start, random.Random(slot).choices(range(1000), k=count), 1)])
for line in sys.stdin:
    began = time.perf_counter()
    for position in range(context, context + STEPS):
        engine.step([Segment(slot, position, [100], 1) for slot in range(int(line))])
    seconds = time.perf_counter() - began
    time.sleep(0.01)  # until its threads have stopped spinning
    print(seconds, flush=True)
