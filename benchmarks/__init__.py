"""Quality and speed against the project's targets. Run `python -m benchmarks`."""
