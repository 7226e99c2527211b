"""An image as parts that can be taken out. It is apart from the others because it needs Pillow."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise, product

from PIL import Image, ImageStat

from slp_lightning.explaining.parts import Parts
from slp_lightning.images import load_image

_GRID = 4
_IMAGE_SIDE = 512


class Regions(Parts):
    """A grid over an image. A region that is taken out gets the image's mean colour."""

    # Across and down, in percent.
    _SPANS = tuple((x, y) for y, x in product(pairwise(range(0, 101, 100 // _GRID)), repeat=2))

    @cached_property
    def _image(self) -> Image.Image:
        image = load_image(self.whole, min_side=_IMAGE_SIDE)
        return image.resize((min(image.width, _IMAGE_SIDE), min(image.height, _IMAGE_SIDE)))

    def _names(self) -> list[str]:
        return [f"x {x[0]}-{x[1]}%, y {y[0]}-{y[1]}%" for x, y in self._SPANS]

    def without(self, groups: Sequence[Sequence[int]]) -> list[Image.Image]:
        colour = tuple(round(mean) for mean in ImageStat.Stat(self._image).mean)
        images = [self._image.copy() for _ in groups]
        for image, group in zip(images, groups, strict=True):
            for x, y in (self._SPANS[at] for at in group):
                left, right = (image.width * share // 100 for share in x)
                top, bottom = (image.height * share // 100 for share in y)
                image.paste(colour, (left, top, right, bottom))
        return images
