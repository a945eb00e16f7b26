"""`forebay bench`: load on an OpenAI-compatible server, and this machine's limits to judge the result by."""
