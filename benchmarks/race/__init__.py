"""Races what zoofuse published against other optimizers."""
