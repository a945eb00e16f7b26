"""The one path from a request to its events, which every API calls, and the engine process behind it.

`ModelRegistry.acquire` finds a `ModelService`, whose `submit` tokenizes a `ModelRequest` (prompts.py), checks it
(limits.py) and returns a `Generation`. When that is first read, the `Dispatcher` has the `RequestPreparer` reserve its
memory and build the engine's sequences. The engine's reports then advance each `SequenceOutput`, which gives events.

The other modules, by subject:

    a request's values   request.py, sampling.py, client.py
    its prompts          pooling_prompts.py, branch_points.py, image_loader.py, image_fetcher.py, image_prompts.py
    its checks           charges.py, token_ids.py, config_rules.py, beams.py
    running it           submits.py, pixels.py, pacing.py, output_text.py, resources/, supervision/
    pooling's results    retrieval.py
    observing it         metrics.py, spans.py, profiling.py
    starting a model     startup.py, planning.py, disk_cache.py, loader.py
    several models       listing.py, shared_models.py, shared_options.py, cores.py
"""
