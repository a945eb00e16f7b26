"""Forebay, an inference server for language models. Every module below this one is internal."""

__version__ = "0.1.0"
