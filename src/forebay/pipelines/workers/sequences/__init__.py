"""Triton's sequence batching, for models that keep state from one request to the next.

model.py     accepts requests, and sends each to the instance that has its sequence
line.py      has what the model keeps for one sequence id: waiting requests, slot, state and idle timer
slots.py     hands out the slots, and has the backlog of those who wait for one
batchers.py  has the direct and oldest strategies
tensors.py   makes the control inputs, the initial state and the inputs of null requests
step.py      stands for a request in the worker, and takes the implicit state out of its responses
"""
