"""gradtx beside its peers, measured in one run. `python -m benchmarks --help` lists the suites."""
