from types import SimpleNamespace

import numpy as np
import pytest

from monitor_server.dashboard.charts.views import Picture


def _follow(view, moments):
    picture = Picture(view)
    browsers = {period: ({}, 0) for period in (1, 2, 1000)}

    def look(period):
        cells, version = browsers[period]
        if version < picture.version:
            update, key = picture.since(version), view.key_fields
            new = {tuple(cell[:key]): cell[key:] for cell in update.cells.tolist()}
            browsers[period] = new if update.reset else cells | new, picture.version
        return browsers[period][0]

    for series in moments:
        while picture.behind(series):
            if isinstance(update := picture.read(series), Exception):
                raise update
            picture.apply(update, series)
            for period in browsers:
                if picture.version % period == 0:
                    look(period)
    for period in browsers:
        np.testing.assert_equal(look(period), look(1))
    return SimpleNamespace(cells=look(1), **dict(picture.since(0).head))


@pytest.fixture(scope="session")
def follow():
    """Shows a view these moments. Returns what browsers then hold, however often they looked."""
    return _follow
