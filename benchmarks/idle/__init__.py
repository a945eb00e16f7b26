"""What the scheduler and the protocol cost, with a back end that costs nothing."""
