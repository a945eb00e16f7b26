"""The models that are measured."""

MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")}
MODEL = MODELS["135M"]
