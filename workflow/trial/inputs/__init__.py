"""Which inputs a trial uses: the samples, and cases that are made up from what the graph does."""
