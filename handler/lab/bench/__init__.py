"""Measures spot-handler beside its peers. docs/performance.md gives the method."""
