"""What runs a fused graph on any device: steps, lifetimes, sizes, control flow and variants."""
