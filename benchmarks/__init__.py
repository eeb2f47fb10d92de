"""Benchmarks. `python -m benchmarks` runs them and rewrites their sections of docs/benchmarks.md."""
