"""Renders the Jinja templates of the HTML pages, and embeds plots in them."""

import base64
from collections.abc import Callable

import jinja2
from matplotlib.axes import Axes

from kvsim import text
from kvsim.report import figure as style
from kvsim.report import units


def plot_as_data_url(draw: Callable[[Axes], None]) -> str:
    """Return a data URL of the plot that `draw` makes, for the `src` of an <img>.

    Unlike an inline SVG, an image cannot run a script, and its ids cannot clash with those of the page.
    """
    with style.figure(size=(4.8, 3.2)) as (fig, (axes,)):
        draw(axes)
        return "data:image/svg+xml;base64," + base64.b64encode(style.as_svg(fig)).decode()


def render_template(template: str, **values: object) -> str:
    """Return the named template filled with the values. HTML and control characters in them are escaped."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("kvsim.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # The exact type is tested, so that the HTML which a macro returns (a subclass of str) is left as it is.
        finalize=lambda value: text.one_line(value) if type(value) is str else value,
    )
    return environment.get_template(template).render(text=text, units=units, **values)
