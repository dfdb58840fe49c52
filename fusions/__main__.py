"""Prints the table of fusions in docs/fusions.md."""

from fusions.catalog import load_fusion, select

print("| Name | Fuses |\n| --- | --- |")
for name in select(None):
    print(f"| `{name}` | {load_fusion(name).summary} |")
