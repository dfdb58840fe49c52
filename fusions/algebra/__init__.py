"""Read-only readers of what a graph computes."""
