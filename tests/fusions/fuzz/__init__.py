"""Random graphs, built for every target and run at unequal and empty sizes: `python -m tests.fusions.fuzz 20000`."""
