"""Lowerings: from a record to the nodes that one target runs fastest. Kernel limits live here."""
