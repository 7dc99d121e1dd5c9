"""Stillshape beside its peers. Not installed with the package; see docs/benchmarks.md."""
