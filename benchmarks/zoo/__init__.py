"""The reference zoo: its models, their inputs, and the exporter that writes them."""
