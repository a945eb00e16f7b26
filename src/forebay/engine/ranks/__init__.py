"""The processes of tensor parallelism.

The engine's process is rank 0, and has the only scheduler. `leader.py` starts a follower's process (`__main__.py`) for
each further rank, and `backend.py` repeats every call of the back end on all of them, in the messages of `calls.py`.
The ranks exchange activations through `backends/torch/group.py`.
"""
