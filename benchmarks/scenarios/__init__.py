from benchmarks.scenarios import drafts, few_rows, fidelity, footprint, races, recurrent, speculation

SCENARIOS = {
    "headline": races.HEADLINE,
    "quality": fidelity.QUALITY,
    "batch": races.BATCH,
    "avx2": races.AVX2,
    "kernels": races.KERNELS,
    "rows": few_rows.FEW_ROWS,
    "length": races.LENGTH,
    "long": races.LONG,
    "phi2": races.PHI2,
    "mixture": races.MIXTURE,
    "lfm2": recurrent.LFM2,
    "qwen3.5": recurrent.QWEN3_5,
    "speculation": speculation.SPECULATION,
    "drafts": drafts.DRAFTS,
    "footprint": footprint.FOOTPRINT,
    "large": footprint.LARGE,
}
