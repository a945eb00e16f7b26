"""Turns a client's picture into the views that a vision tower takes, and the text that stands for it in a prompt."""

from forebay.inputs.images.families import load_processor
from forebay.inputs.images.image import Image, decode_base64
from forebay.inputs.images.processor import ImageProcessor, Layout, View

__all__ = ["Image", "ImageProcessor", "Layout", "View", "decode_base64", "load_processor"]
