from benchmarks.scenarios import fidelity, footprint, races, speculation

SCENARIOS = {
    "headline": races.HEADLINE,
    "quality": fidelity.QUALITY,
    "batch": races.BATCH,
    "avx2": races.AVX2,
    "length": races.LENGTH,
    "long": races.LONG,
    "phi2": races.PHI2,
    "speculation": speculation.SPECULATION,
    "footprint": footprint.FOOTPRINT,
}
