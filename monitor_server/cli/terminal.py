"""Writes to stdout through Rich. Users' text stays text, and cannot steer the terminal."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from rich.cells import cell_len
from rich.console import Console
from rich.live import Live
from rich.text import Text

from monitor_core.names import printable

STRONG, BAD, AMBER, GOOD = "bold", "bold red", "bold yellow", "green"

_COLUMNS = 80
_FEWEST_COLUMNS = 40
_LOOKALIKES = {"×": "x", "…": "...", "≤": "<=", "≥": ">=", "·": "|", "█": "#", "░": "."}


class Terminal(Console):
    """A pipe or a file gets no control codes, whatever FORCE_COLOR says."""

    def __init__(self) -> None:
        is_terminal = sys.stdout.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")
        super().__init__(force_terminal=is_terminal, force_jupyter=False, highlight=False)

    def on_broken_pipe(self) -> None:
        """Rich would exit with 1, which from ``check`` says that the run has findings."""
        with suppress(SystemExit):
            super().on_broken_pipe()
        raise BrokenPipeError

    @property
    def columns(self) -> int:
        return max(min(self.width, _COLUMNS), _FEWEST_COLUMNS) if self.is_terminal else _COLUMNS

    def can_encode(self, text: str) -> bool:
        return text.encode(self.encoding, "ignore").decode(self.encoding) == text

    def clipped(self, text: str) -> Text:
        """One line. A text that is too long loses its end."""
        line, dots = Text(self._safe(text).rstrip()), self._safe("…")
        if line.cell_len > self.columns:
            line.truncate(self.columns - len(dots))
            line.append(dots)
        return line

    def row(self, name: str, width: int, figures: str) -> list[Text]:
        """A name that is wider than its column stands above. Cut short, many would look alike."""
        if (spare := width - cell_len(self._safe(name))) >= 0:
            return [self.clipped(f"{name}{' ' * spare} {figures}")]
        return [*self.paragraph(name), self.clipped(f"{' ' * width} {figures}")]

    def paragraph(self, text: str, lead: str = "", style: str = "", indent: int = 0) -> list[Text]:
        """``lead`` comes first, in ``style``. Lines after the first are indented by two."""
        whole = Text(" ".join(self._safe(f"{lead} {text}").split()))
        whole.stylize(style, 0, len(self._safe(lead)))
        lines = list(whole.wrap(self, self.columns - indent - 2))
        for at, line in enumerate(lines):
            line.rstrip()
            line.pad_left(2 if at else indent)
        return lines

    def print_lines(self, lines: Sequence[Text]) -> None:
        self.print(Text("\n").join(lines), soft_wrap=True)

    def print_table(
        self, titles: Sequence[str], rows: Sequence[Sequence[str]], numeric: str
    ) -> None:
        """Each row is one whole line, however narrow the terminal, for ``grep`` and for copying.

        Rich's own table takes a second for a few thousand rows.
        """
        columns = []
        for title, *cells in zip(titles, *rows, strict=True):
            texts = [title, *map(self._safe, cells)]
            widths = list(map(cell_len, texts))
            widest, form = max(widths), "{1}{0}" if title == numeric else "{0}{1}"
            pads = [" " * (widest - width) for width in widths]
            columns.append(map(form.format, texts, pads))
        head, *lines = ("  ".join(cells).rstrip() for cells in zip(*columns, strict=True))
        self.print_lines([Text(head, STRONG)])
        sys.stdout.writelines(f"{line}\n" for line in lines)
        sys.stdout.flush()

    @contextmanager
    def redrawing(self) -> Iterator[Callable[[Sequence[Text]], None]]:
        """Yields a function that draws lines: on a terminal over the last, in a pipe after them."""
        drawn: Sequence[Text] = ()

        def draw(lines: Sequence[Text]) -> None:
            nonlocal drawn
            if self.is_terminal:
                live.update(Text("\n").join(lines), refresh=True)
            elif lines != drawn:
                self.print_lines([Text(), *lines] if drawn else lines)
            drawn = lines

        with Live(console=self, auto_refresh=False) as live:
            self.show_cursor()  # or it would stay hidden if the process is killed or suspended
            yield draw

    def _safe(self, text: str) -> str:
        if self.can_encode(text := printable(text)):
            return text
        text = "".join(c if self.can_encode(c) else _LOOKALIKES.get(c, c) for c in text)
        return text.encode(self.encoding, "backslashreplace").decode(self.encoding)
