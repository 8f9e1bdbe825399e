"""Stand-ins for benchmarks: random weights, and a script for their decisions. Real calls use none of this."""
