"""The schedule for contractions, and the microkernel that it calls."""
