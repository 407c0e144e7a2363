"""Fills the pages' templates. What a user wrote stays text."""

import base64
from collections.abc import Callable

import jinja2
from matplotlib.axes import Axes

from kvsim import text
from kvsim.report import figure as style


def image(draw: Callable[[Axes], None]) -> str:
    """As an image, an SVG can run no script and clash with no id on the page."""
    with style.figure(size=(4.8, 3.2)) as (made, (axes,)):
        draw(axes)
        return "data:image/svg+xml;base64," + base64.b64encode(style.as_svg(made)).decode()


def filled(template: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("kvsim.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: text.one_line(value) if type(value) is str else value,
    )
    return environment.get_template(template).render(text=text, **values)
