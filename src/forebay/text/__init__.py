"""Text in, token ids out, and back: chat templates, tokenizing, stop strings, grammars, and the parsing of replies."""
