"""The engine: a scheduler, a pool of KV pages and the step loop, run in a process of their own."""
