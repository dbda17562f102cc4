"""What runs native kernels: the thread pool, the executor and the operating system."""
