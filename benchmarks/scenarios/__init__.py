from benchmarks.scenarios import drafts, few_rows, fidelity, footprint, headline, races, recurrent, speculation

SCENARIOS = {
    "headline": headline.HEADLINE,
    "runtimes": races.RUNTIMES,
    "quality": fidelity.QUALITY,
    "batch": races.BATCH,
    "kernels": races.KERNELS,
    "rows": few_rows.FEW_ROWS,
    "length": races.LENGTH,
    "mixture": races.MIXTURE,
    "lfm2": recurrent.LFM2,
    "qwen3.5": recurrent.QWEN3_5,
    "speculation": speculation.SPECULATION,
    "drafts": drafts.DRAFTS,
    "footprint": footprint.FOOTPRINT,
    "large": footprint.LARGE,
}
