"""Fits the ways to quantize each layer to the samples, and measures what each does to the outputs."""
