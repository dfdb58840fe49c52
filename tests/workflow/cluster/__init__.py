"""Tests on real Ray. As a package, they can share one cluster, which ends with the last of them."""
