"""drpipe beside its peers, on the same input and cores. See docs/performance.md."""
