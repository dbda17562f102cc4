"""Code generators: each turns target-neutral kernels into something that runs."""
