"""What the benchmarks run: time loops and recurrent cells, written as a user would."""
