"""Which candidate to publish: `propose` says what to try next, `evaluate` measures it, and `select` decides."""
