"""Speed comparison with TRL on identical workloads. `python -m benchmarks.speed --help` lists them."""
