"""Hooks for schemathesis. Most names and missing tensors become real ones, or nearly all would be refused at once."""

import schemathesis

MODELS = "echo", "twice"


@schemathesis.hook
def before_call(context, case, kwargs):
    if isinstance(case.body, bytes) and case.body.isspace():  # It is meant to be malformed, but we take it as no body.
        case.body += b"?"
    path = case.path_parameters or {}
    body = case.body if isinstance(case.body, dict) else {}
    pick = len(str(path.get("name", ""))) % 8
    if pick:
        path["name"] = MODELS[pick % 2] if case.path.startswith("/v2") else "tiny"
    if case.path.endswith("/unload") and path.get("name") in MODELS:  # Or the other routes would rightly answer 503.
        path["name"] = "spare"
    if "version" in path and len(str(path["version"])) % 8:
        path["version"] = "1"
    if case.path.endswith("/register") and isinstance(body.get("key"), str):  # No other program's memory is opened.
        body["key"] = f"forebay-absent-{body['key']}"
    if "/generate" in case.path and len(body) % 4:
        body["X"] = [7]
    if case.path.endswith("/infer") and body.get("inputs") == []:
        body["inputs"] = [{"name": "X", "datatype": "INT32", "shape": [1], "data": [7]}]
    if case.path in ("/v1/embeddings", "/api/embed", "/api/embeddings") and isinstance(body.get("model"), str | None):
        body["model"] = "encoder"
    elif isinstance(body.get("model"), str) and len(body["model"]) % 8:
        body["model"] = "tiny"
