"""Self-contained HTML pages, in which users' text stays text."""

import base64
import io
from functools import cache
from typing import Any

import numpy as np
from PIL import Image

from jaxconv.interop.arrays import default_classes


def render(template: str, **values: Any) -> bytes:
    """A template has the filters `picture`, `figure`, `percent`, `number` and `readable`."""
    import jinja2

    loader = jinja2.PackageLoader("jaxconv.evaluation")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    environment.filters |= {
        "picture": _picture,
        "figure": _figure,
        "percent": percent,
        "number": "{:,}".format,
        "readable": readable,
    }
    page = environment.get_template(f"{template}.html.jinja").render(**values)
    return page.encode(errors="replace")


def percent(share: float | None, digits: int = 1) -> str:
    return "-" if share is None else f"{share:.{digits}%}"


def readable(name: str) -> str:
    """The WordNet id of one of ImageNet's classes gets its word: `n01440764 tench`."""
    return _by_wordnet_id().get(name, name)


@cache
def _by_wordnet_id() -> dict[str, str]:
    return {name[:9]: name for name in default_classes(1000, imagenet=True)}


def _picture(pixels: np.ndarray, side: int = 160, kind: str = "png") -> str:
    image, content = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((side, side))
    image.save(content, kind, quality=88, compress_level=3)
    return _address(content, kind)


def _figure(figure: Any) -> str:
    figure.savefig(content := io.BytesIO(), format="png")
    return _address(content, "png")


def _address(content: io.BytesIO, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
