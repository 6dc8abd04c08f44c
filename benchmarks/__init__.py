"""The benchmarks of docs/benchmarks.md. This file keeps an installed `benchmarks` package from shadowing them."""
