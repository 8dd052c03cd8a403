"""This module checks what a program says of its run: added settings, tags and a note."""

import reprlib
from collections.abc import Iterable

from monitor_client.lifecycle import origin
from monitor_core import masking
from monitor_core.protocol import limits
from monitor_core.protocol.records import RunUpdate

_TAGS_WITH_REPEATS = 100 * limits.TAGS


def check(call: str, config: object, tags: object, note: object) -> RunUpdate:
    added = origin.checked_config(call, config)
    if not isinstance(added, dict | None):
        raise TypeError(
            f"{call}(): config must have named settings, and {type(config).__name__} has none. "
            'Write it as config={"name": value}.'
        )
    return RunUpdate(
        config=added,
        tags=None if tags is None else _tags(call, tags),
        note=None if note is None else _note(call, note),
    )


def _tags(call: str, given: object) -> tuple[str, ...]:
    fix = 'Write it as tags=["baseline", "gpu"].'
    if isinstance(given, str):
        given = [given]
    if not isinstance(given, Iterable) or isinstance(given, bytes | dict):
        raise TypeError(
            f"{call}(): tags must be a list of strings, not {reprlib.repr(given)}. {fix}"
        )
    tags = {}
    for count, tag in enumerate(given):
        if not isinstance(tag, str):
            raise TypeError(f"{call}(): tags has {reprlib.repr(tag)}, which is not a string. {fix}")
        if not 0 < len(text := tag.strip()) <= limits.NAME_CHARS:
            raise ValueError(
                f"{call}(): a tag is {f'{len(text):,} characters long' if text else 'blank'}. "
                f"Use between 1 and {limits.NAME_CHARS} characters."
            )
        tags[masking.name(text)] = True
        if len(tags) > limits.TAGS or count > _TAGS_WITH_REPEATS:
            raise ValueError(f"{call}(): there are too many tags. Use at most {limits.TAGS}.")
    return tuple(tags)


def _note(call: str, given: object) -> str:
    if not isinstance(given, str):
        raise TypeError(f"{call}(): note must be a string, not {type(given).__name__}.")
    if len(given) > limits.NOTE_CHARS:
        raise ValueError(
            f"{call}(): note has {len(given):,} characters. Use at most {limits.NOTE_CHARS:,}."
        )
    return masking.text(given)[: limits.NOTE_CHARS]
