"""What a step of a few rows costs over a step of one. Small batches and drafts depend on it."""

import time

from benchmarks import ours
from benchmarks.contender import Contender
from benchmarks.models import LARGE_MODEL, checkpoint
from benchmarks.scenarios.setting import Scenario, Setting
from benchmarks.timing import Result
from stillshape.folder import open_folder
from stillshape.pipelines.engines import DEFAULT_ENGINE, open_engine
from stillshape.pipelines.engines.protocol import EngineSettings, Segment

ROWS = (1, 2, 4, 6, 8)
CONTEXT = 256


def _large_model(setting: Setting) -> list[Contender]:
    return [ours.contender(checkpoint(LARGE_MODEL), setting.precision)]


def _measure(contenders: list[Contender], setting: Setting) -> Result:
    engine = open_engine(DEFAULT_ENGINE, open_folder(contenders[0].model), EngineSettings(512, setting.threads, 1))
    token_ids = list(range(1000, 1000 + CONTEXT))
    engine.step([Segment(0, 0, token_ids, 1)])
    rows = [{"rows": count, "seconds": []} for count in ROWS]
    for number in range(setting.rounds):
        for row in rows if number % 2 else reversed(rows):
            began = time.perf_counter()
            engine.step([Segment(0, CONTEXT, token_ids[: row["rows"]], row["rows"])])
            row["seconds"].append(time.perf_counter() - began)
    engine.close()
    return {"context": CONTEXT, "rows": rows}


FEW_ROWS = Scenario("steps of 1 to 8 rows", 61, _large_model, _measure)
