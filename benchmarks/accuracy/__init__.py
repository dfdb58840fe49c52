"""Races lower precisions on a CPU, at equal accuracy. docs/benchmarks.md has the commands."""
