"""The CPU kernel of one GRU layer in one direction. Importing `launch` loads Numba."""
