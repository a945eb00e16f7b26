"""The engine: a scheduler, a pool of KV pages and the step loop, run in a process of their own.

Read messages.py first, which is all that the server process and the engine say to each other. Then read loop.py, which
runs the steps, scheduler.py, which decides which sequences run, and step_plan.py, which divides a step among them.

The other modules, by subject:

    a sequence's records   sequence.py, state.py, encoding.py, prompt_images.py
    sharing a step         fairness.py, step_time.py, mask_budget.py
    the next token         grammar.py, words.py, reasoning_limit.py, post_processing.py, speculation/, beams/
    what the engine holds  cache/, images/, resources.py
    its processes          __main__.py, ranks/, profiler.py
"""
