"""The NVIDIA back end: kernels printed as Triton, and what compiles and launches them."""
