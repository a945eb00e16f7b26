"""What every family's image processor does: it plans a layout from a picture's size, and later makes the pixels.

Planning decodes nothing, so a prompt and its cache keys are known while the picture is still compressed.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from forebay.inputs.images.decoding import Size, decode, decoding_bytes, resizing_bytes
from forebay.inputs.images.image import Image

if TYPE_CHECKING:
    from PIL.Image import Image as Picture


@dataclass(frozen=True, slots=True)
class View:
    """One RGB picture that the vision tower attends over: a tile, or the whole picture."""

    width: int
    height: int
    grid: tuple[int, int]
    """The rows and columns of the tokens that the tower makes of it."""
    corner: tuple[int, int] | None = None
    """The left and top of a tile in the resized picture. Without it, the view is that whole picture, resized."""

    @property
    def tokens(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def nbytes(self) -> int:
        return self.width * self.height * 3


@dataclass(frozen=True, slots=True)
class Layout:
    """How one picture enters a prompt."""

    text: str
    """This replaces the chat template's placeholder. It has the image token once for each view, in order.

    Tokenize it with the text around it, since newlines merge. Then repeat each image token `View.tokens` times.
    """
    views: tuple[View, ...]
    resizes: tuple[Size, ...]
    """The sizes that the picture goes through, in order, before the views are taken from it."""

    @property
    def tokens(self) -> int:
        """The number of tokens that the tower makes. The markers in `text` come on top."""
        return sum(view.tokens for view in self.views)


@dataclass(frozen=True, kw_only=True)
class ImageProcessor(ABC):
    placeholder: str
    """What the chat template writes for an image."""
    image_token: str
    """The token whose embedding the tower's output replaces."""
    resample: int
    """pillow's number for the filter."""

    @property
    def marker(self) -> str:
        """The placeholder, with any tokens that the chat template writes around it."""
        return self.placeholder

    @property
    @abstractmethod
    def max_view_tokens(self) -> int:
        """No view has more tokens than this."""

    @property
    @abstractmethod
    def max_image_tokens(self) -> int:
        """No layout has more tokens than this."""

    @abstractmethod
    def layout(self, width: int, height: int, low_detail: bool = False) -> Layout:
        """Plans a picture of this upright size. `low_detail` is OpenAI's `detail: low`."""

    def digest(self, image: Image, layout: Layout, index: int) -> bytes:
        """Returns a SHA-256 of all that decides the pixels of one of the layout's views."""
        view = layout.views[index]
        recipe = (self.resample, layout.resizes, view.width, view.height, view.corner)
        return hashlib.sha256(image.digest + repr(recipe).encode()).digest()

    def pixels(self, image: Image, layout: Layout, indices: Sequence[int] | None = None) -> list[NDArray[np.uint8]]:
        """Decodes the image and returns these views, or all of them, each as [height, width, 3].

        Raises InvalidRequest if the file's pixels are damaged.
        """
        picture = decode(image, layout.resizes[0], self.resample)
        for size in layout.resizes[1:]:
            picture = picture.resize(size, self.resample)
        views = layout.views if indices is None else [layout.views[index] for index in indices]
        return [np.asarray(self._take(picture, view)) for view in views]

    def peak_bytes(self, image: Image, layout: Layout) -> int:
        """Returns an upper bound on the memory that `pixels` takes, its result included."""
        size = layout.resizes[0]
        peak = decoding_bytes(image, size)
        for target in layout.resizes[1:]:
            peak = max(peak, resizing_bytes(size, target))
            size = target
        # NumPy gets a view's bytes in pieces, which pillow then joins.
        taking = max(resizing_bytes(size, (view.width, view.height)) + view.nbytes for view in layout.views)
        return max(peak, taking + sum(view.nbytes for view in layout.views))

    def _take(self, picture: "Picture", view: View) -> "Picture":
        if view.corner is None:
            return picture.resize((view.width, view.height), self.resample)
        left, top = view.corner
        return picture.crop((left, top, left + view.width, top + view.height))
