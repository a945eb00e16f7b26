"""The routes for reranking, scoring and classifying, as Jina, Cohere, vLLM and TEI shape them."""
