"""What may fuse, what pays, and what the fused kernels are called."""
