"""The packed convolution's CPU kernel. Importing a module here loads Numba."""
