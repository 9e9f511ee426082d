"""The measurements behind docs/performance.md, each with a `make` target."""
