"""Jianmu's benchmarks. Run `python -m contrib.benchmarks --help` in a clone."""
