"""Ollama's API, for the clients that speak nothing else."""
