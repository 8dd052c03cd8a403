"""Checks the name of a run, a series or a bar. It may be any text, within a length."""

from monitor_core.protocol import limits


def check(call: str, name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(
            f"{call}(): name must be a string, not {type(name).__name__}. "
            f'Write it as {call}(name="...", ...), and check the order of the arguments.'
        )
    if not 0 < len(name) <= limits.NAME_CHARS:
        raise ValueError(
            f"{call}(): name has {len(name)} characters. Use between 1 and {limits.NAME_CHARS}."
        )
    return valid(name)


def valid(text: str) -> str:
    """``text`` as valid Unicode, which a file's name need not be."""
    return text.encode(errors="backslashreplace").decode()


def printable(text: str) -> str:
    """Control characters become escapes, and not spaces, so that two names never look alike."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def one_line(text: str) -> str:
    """A user's text, without what could move a cursor or begin a line."""
    return "".join(c if c.isprintable() else " " for c in text)


def as_cell(text: str) -> str:
    """For a CSV file. A spreadsheet would run text that starts like a formula."""
    return f"'{text}" if text.lstrip().startswith(tuple("=+-@")) else text
