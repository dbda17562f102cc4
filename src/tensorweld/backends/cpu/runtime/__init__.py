"""What runs native kernels: the thread pool, the executor and recycled memory."""
