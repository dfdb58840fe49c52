"""Recognisers: from an anchor node to a record of what is computed, whatever the target."""
