"""Measures zoofuse. docs/benchmarks.md describes the commands."""
