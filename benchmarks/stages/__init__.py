"""Runs the benchmarks as steps that can be stopped and resumed."""
