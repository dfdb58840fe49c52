"""Reading, editing and writing graphs, with the weights left on disk."""
