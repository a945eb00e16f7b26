"""What the machine offers, and how the memory budget is divided."""
