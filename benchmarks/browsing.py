"""Timing in Chromium, by the page's own clock, up to the frame that shows the result."""

from contextlib import contextmanager

_WATCH = """
    window.longest = 0;
    new PerformanceObserver((found) => {
        for (const task of found.getEntries()) longest = Math.max(longest, task.duration);
    }).observe({ type: "longtask" });
    addEventListener("pointerup", (event) => { window.released = event.timeStamp }, true);
    window.when = (holds) => new Promise((resolve) => {
        const painted = () => setTimeout(() => resolve(performance.now()));
        const look = () => (holds() ? painted() : requestAnimationFrame(look));
        requestAnimationFrame(look);
    });
"""


@contextmanager
def visit(browser, url, condition):
    """A first visit, with nothing cached. ``page.shown`` is when ``condition`` held, in ms."""
    page = browser.new_page(viewport={"width": 1400, "height": 1000})
    page.add_init_script(f"{_WATCH}; window.shown = when(() => {condition});")
    page.goto(url, wait_until="commit")
    page.shown = page.evaluate("shown")
    try:
        yield page
    finally:
        page.close()


def zoom(page, area, middle, share, *conditions):
    """Drags over a share of ``area``. Gives the ms from the release until each condition held."""
    box = area.bounding_box()
    start, end = (box["x"] + box["width"] * (middle + side * share / 2) for side in (-1, 1))
    page.mouse.move(start, box["y"] + box["height"] / 4)
    page.mouse.down()
    page.mouse.move(end, box["y"] + 3 * box["height"] / 4, steps=3)
    page.evaluate("when(() => true)")
    waits = ", ".join(f"when(() => {condition})" for condition in conditions)
    page.evaluate(f"() => {{ window.zoomed = Promise.all([{waits}]) }}")
    page.mouse.up()
    return page.evaluate("zoomed.then((times) => times.map((time) => time - released))")
