"""What a function reads besides its arguments."""
