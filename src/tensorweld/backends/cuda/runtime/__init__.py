"""What runs kernels on a GPU: the driver, memory and launches."""
