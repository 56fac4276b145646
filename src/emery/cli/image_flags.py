"""The flags for image preprocessing."""

import re
from dataclasses import dataclass
from typing import Annotated, Any

import typer
from typer import Option

from emery.tools.data.images import ImageOptions


def _flag(metavar: str | None, text: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=text, rich_help_panel="Images")


@dataclass(frozen=True)
class ImageFlags:
    """The unparsed flags, which `options` turns into `ImageOptions`."""

    resize: Annotated[
        str | None, _flag("HxW|N", "Stretch to HxW; or fit the shorter side to N, and crop.")
    ] = None
    layout: Annotated[
        str | None, _flag("nchw|nhwc", "By default inferred from the input's shape.")
    ] = None
    scale: Annotated[
        float | None, _flag(None, "Multiplies pixel values: by default 1/255 for floats, or 1.")
    ] = None
    mean: Annotated[str, _flag("R,G,B", "Subtracted after scaling; or one number.")] = "0"
    std: Annotated[str, _flag("R,G,B", "The divisor after that; or one number.")] = "1"
    bgr: Annotated[bool, _flag(None, "Order the channels BGR, not RGB.", "--bgr")] = False
    letterbox: Annotated[
        bool, _flag(None, "Fit the whole image in, with margins, and do not crop.", "--letterbox")
    ] = False
    fill: Annotated[int, _flag("LEVEL", "The gray of a letterbox's margins, from 0 to 255.")] = 114

    def options(self) -> ImageOptions:
        resize: int | tuple[int, int] | None = None
        if self.resize is not None:
            if not (sides := re.fullmatch(r"(\d{1,9})(?:[x,](\d{1,9}))?", self.resize.lower())):
                raise typer.BadParameter(f"--resize takes HxW or N, not {self.resize!r}")
            resize = (int(sides[1]), int(sides[2])) if sides[2] else int(sides[1])
        layout = self.layout and self.layout.lower()
        return ImageOptions(
            resize,
            layout,
            self.scale,
            _parse_numbers(self.mean),
            _parse_numbers(self.std),
            self.bgr,
            self.letterbox,
            self.fill,
        )


def _parse_numbers(text: str) -> list[float]:
    try:
        return list(map(float, text.split(",")))
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a comma-separated list of numbers") from None
