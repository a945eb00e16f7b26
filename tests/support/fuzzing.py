"""Hooks for schemathesis. Most of its names are swapped for real ones, or nearly every request would be a 404."""

import schemathesis

MODELS = "echo", "twice"


@schemathesis.hook
def before_call(context, case, kwargs):
    path, body = case.path_parameters or {}, case.body if isinstance(case.body, dict) else {}
    if "name" in path and (pick := len(str(path["name"])) % 8):
        path["name"] = MODELS[pick % 2] if case.path.startswith("/v2") else "tiny"
    if case.path.endswith("/unload") and path.get("name") in MODELS:  # Or the other routes would rightly answer 503.
        path["name"] = "spare"
    if "version" in path and len(str(path["version"])) % 8:
        path["version"] = "1"
    if case.path == "/v1/embeddings" and isinstance(body.get("model"), str | None):
        body["model"] = "encoder"
    elif isinstance(body.get("model"), str) and len(body["model"]) % 8:
        body["model"] = "tiny"
