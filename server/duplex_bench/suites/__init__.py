"""Fixed benchmarks with pass or fail targets."""
