"""The response cache: one store for the whole repository, and a lookup in front of each model that enables it."""
