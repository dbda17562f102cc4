"""What runs a compiled kernel: NVIDIA's driver, or Triton's interpreter."""
