"""Beam search. `search.py` is the algorithm, and `sequences.py` runs it on the scheduler's sequences and pages."""
