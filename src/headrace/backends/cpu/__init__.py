"""The CPU backend: Numba kernels, recorded on a tape and replayed by a pool of threads."""
