"""tensorweld beside torch eager and Inductor on an NVIDIA GPU. It downloads nothing."""
