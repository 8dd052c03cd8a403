"""The dashboard's charts as a user meets them: by name, by pointer, and by their pixels."""

import math
import re

from playwright.sync_api import expect

_PIXELS = """(canvas, [left, top, size]) => {
    const box = canvas.getBoundingClientRect();
    const [x, y] = [left - box.left, top - box.top].map((at) => Math.floor(at) - (size - 1) / 2);
    return [...canvas.getContext("2d").getImageData(x, y, size, size).data];
}"""


def panel(page, name):
    return page.get_by_role("figure", name=name, exact=True)


def download(page, name, kind):
    """The path of a chart's PNG, SVG or CSV."""
    figure = panel(page, name)
    figure.scroll_into_view_if_needed()
    expect(figure.locator(".area")).to_have_attribute("aria-busy", "false")
    figure.get_by_role("button", name="Download", exact=True).click()
    with page.expect_download() as saved:
        figure.get_by_role("button", name=kind, exact=True).click()
    assert saved.value.suggested_filename.endswith(f".{kind.lower()}")
    return saved.value.path()


class Chart:
    def __init__(self, page, name, log=False):
        self.page, self.figure, self._log = page, panel(page, name), log
        self.area = self.figure.locator(".area")
        self.note = self.figure.locator(".note")
        self.reading = self.note.locator(".value")
        self.legend = self.figure.locator(".legend .value")

    def range(self, axis):
        """Of the axis x or y, once the chart shows what it was last asked for."""
        self.figure.scroll_into_view_if_needed()
        expect(self.area).to_have_attribute("aria-busy", "false")
        return [float(end) for end in self.area.get_attribute(f"data-{axis}").split()]

    def place(self, x, y=None):
        """On the screen. Without ``y``, half way up."""
        (left, right), (low, high) = self.range("x"), self.range("y")
        box, scale = self.area.bounding_box(), math.log if self._log else float
        up = 0.5 if y is None else (scale(y) - scale(low)) / (scale(high) - scale(low))
        across = (x - left) / (right - left)
        return box["x"] + across * box["width"], box["y"] + (1 - up) * box["height"]

    def hover(self, x, y=None):
        self.page.mouse.move(*self.place(x, y))

    def click(self, x, y=None):
        self.page.mouse.click(*self.place(x, y))

    def drag(self, start, end):
        there = self.place(*end)
        self.hover(*start)
        self.page.mouse.down()
        self.page.mouse.move(*there)
        self.page.mouse.up()

    def colour(self, x, y):
        return tuple(self._pixels(x, y, 1)[:3])

    def inked(self, x, y):
        """Whether anything with a colour, unlike the grid, is drawn within two pixels."""
        data = self._pixels(x, y, 5)
        pixels = (data[at : at + 4] for at in range(0, len(data), 4))
        return any(max(rgb) - min(rgb) > 60 and alpha > 50 for *rgb, alpha in pixels)

    def _pixels(self, x, y, size):
        return self.figure.locator("canvas").evaluate(_PIXELS, [*self.place(x, y), size])


def expect_estimate(cell, value):
    """The cell shows the value, rounded to however many digits it has."""
    forms = (re.escape(f"{value:.{decimals}f}") for decimals in range(12))
    expect(cell).to_have_text(re.compile(f"^({'|'.join(forms)})$"))
