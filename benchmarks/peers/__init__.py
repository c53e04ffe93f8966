"""What the benchmarks compare torchnerv with: other libraries, and the plain ways in torch."""
