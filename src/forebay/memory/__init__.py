"""What the machine offers, the plan that divides the memory budget, and the ledger that keeps to it."""
