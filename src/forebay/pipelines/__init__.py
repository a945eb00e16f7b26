"""A repository of models in Triton's layout: Python, ONNX, PyTorch and language models, and ensembles of them.

Every kind of model is a `RepositoryModel` (model.py), which queues each `InferRequest` (request.py) until it can start.

    config/            reads and checks a config.pbtxt
    repository/        finds models on disk, and loads and unloads them
    workers/           batches requests onto the processes of a Python, ONNX or PyTorch model
      sequences/       keeps each sequence of a stateful model on one instance, with its state
    ensemble/          passes a request through a graph of other models
    language_model.py  turns tensors into a request to a `ModelService`
    model_json.py      reads a language model's settings
    tuning.py          reads the parameters of ONNX and PyTorch models
    task_model.py      admits requests to an ensemble or a language model, and runs each as an asyncio task
    response_cache/    answers a repeated request before it reaches the queue
    regions.py         keeps the shared memory that clients register for their tensors
    scheduling/        has the queue, the dynamic batcher and the resource pools

All of it but workers/child/ runs on the server's event loop.
"""
