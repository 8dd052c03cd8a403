"""Fits text to stdout. Much of it is users' own, and must not steer the terminal."""

import os
import shutil
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Literal

from monitor_core.names import printable

Tone = Literal["plain", "strong", "bad", "well"]

_COLUMNS = 80
_FEWEST_COLUMNS = 40
_STYLES: dict[Tone, str] = {"strong": "1", "bad": "1;31", "well": "32"}
_LOOKALIKES = {"×": "x", "…": "...", "≤": "<=", "≥": ">=", "·": "|", "█": "#", "░": "."}


class Screen:
    """In a pipe or a file, it writes no control codes."""

    def __init__(self) -> None:
        self.is_terminal = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
        self._coloured = self.is_terminal and not os.environ.get("NO_COLOR")
        self._encoding = sys.stdout.encoding or "ascii"
        self._drawn = 0

    @property
    def columns(self) -> int:
        room = shutil.get_terminal_size().columns if self.is_terminal else _COLUMNS
        return max(min(room, _COLUMNS), _FEWEST_COLUMNS)

    @property
    def rows(self) -> int:
        """How many lines can be drawn over again."""
        return max(shutil.get_terminal_size().lines - 1, 1)

    def takes(self, text: str) -> bool:
        return text.encode(self._encoding, "ignore").decode(self._encoding) == text

    def line(self, text: str) -> str:
        """A text that is too long loses its end."""
        if _width(text := self._safe(text).rstrip()) <= self.columns:
            return text
        dots = self._safe("…")
        return _prefix(text, self.columns - len(dots)) + dots

    def row(self, name: str, width: int, figures: str) -> list[str]:
        """A name that is wider than its column stands above. Cut short, many would look alike."""
        if (spare := width - _width(self._safe(name))) >= 0:
            return [self.line(f"{name}{' ' * spare} {figures}")]
        return [*self.paragraph(name), self.line(f"{' ' * width} {figures}")]

    def paragraph(
        self, text: str, lead: str = "", tone: Tone = "plain", indent: int = 0
    ) -> list[str]:
        """``lead`` comes first, in its tone. Lines after the first are indented by two more."""
        lead = self._safe(lead)
        words = self._safe(f"{lead} {text}").split()
        first, *others = _wrapped(words, self.columns - indent - 2)
        if lead and self._coloured and tone in _STYLES:
            first = f"\x1b[{_STYLES[tone]}m{first[: len(lead)]}\x1b[0m{first[len(lead) :]}"
        return [" " * indent + first, *("  " + line for line in others)]

    def draw(self, lines: Sequence[str]) -> None:
        """On a terminal, in place of what it drew last."""
        again = f"\x1b[{self._drawn}F\x1b[J" if self.is_terminal else "\n"
        print(again * bool(self._drawn) + "\n".join(lines), flush=True)
        self._drawn = len(lines)

    def _safe(self, text: str) -> str:
        if self.takes(text := printable(text)):
            return text
        text = "".join(c if self.takes(c) else _LOOKALIKES.get(c, c) for c in text)
        return text.encode(self._encoding, "backslashreplace").decode(self._encoding)


def _width(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def _prefix(text: str, width: int) -> str:
    text = text[:width]
    while _width(text) > width:
        text = text[:-1]
    return text


def _wrapped(words: list[str], width: int) -> Iterator[str]:
    """``textwrap`` counts characters, some of which take two columns."""
    line = ""
    for word in words:
        if line and _width(f"{line} {word}") > width:
            yield line
            line = ""
        line = f"{line} {word}" if line else word
        while _width(line) > width:
            yield (head := _prefix(line, width))
            line = line[len(head) :]
    yield line
