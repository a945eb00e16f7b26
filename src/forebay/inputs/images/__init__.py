"""Turns a client's picture into the views that a vision tower takes, and the text that stands for it in a prompt."""

from forebay.inputs.images.families import load_processor
from forebay.inputs.images.image import Image
from forebay.inputs.images.processor import ImageProcessor, Layout, View

__all__ = ["Image", "ImageProcessor", "Layout", "View", "load_processor"]
