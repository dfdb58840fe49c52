"""Runs jobs on Ray. Nothing outside this package imports it."""

from workflow.cluster.connection import connect

__all__ = ["connect"]
