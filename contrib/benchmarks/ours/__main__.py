"""`python -m contrib.benchmarks.ours WORKLOAD N` runs one of Jianmu's workloads alone."""

from contrib.benchmarks.harness import main
from contrib.benchmarks.ours import find

main(find)
