"""The bundle for a machine with no network."""
