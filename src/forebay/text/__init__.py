"""Text in, token ids out, and back: chat templates, tokenizing, incremental detokenizing and stop strings."""
