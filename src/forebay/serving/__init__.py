"""The one path from a request to its events, which every door calls, and the engine process behind it."""
