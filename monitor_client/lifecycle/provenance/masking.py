"""This module holds the one rule for what is a secret, in configs, command lines and tracebacks.

A value is a secret if its name ends in a word such as ``password`` or ``token``. In machine
learning a token is more often a piece of text, and a key a random seed, so ``pad_token``,
``max_tokens`` and ``rng_key`` are ordinary settings.
"""

import os
import re
from collections.abc import Iterable, Sequence

from monitor_client import names, settings

HIDDEN = "***"

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_ENDING = re.compile(
    r"(?:password|passwd|passphrase|secret|authorization|credentials?"
    r"|(?:\b|api|auth|access|hf)token|(?:api|access|secret|private|account|license|wandb) ?key)$"
)
_PIECE_OF_TEXT = re.compile(
    r"\b(?:bos|eos|eot|eod|sos|pad|padding|unk|unknown|sep|cls|class|mask|start|end|stop|special"
    r"|first|last|next|per|image|blank|space|prefix|suffix|placeholder|target) token$"
)
_PLACE_IN_A_VOCABULARY = re.compile(r"[a-z][-_]?token=\d{1,6}$", re.IGNORECASE)
# name=value, name = "value" or "name": "value". A name's length is bounded, to keep this linear.
_LABEL = re.compile(r"""(?<![\w-])([\w-]{1,80})(?:=(?!=)|["']?(?: ?= ?|: ?)(?=b?["']))""")
_VALUE = re.compile(r"""b?["'](.+?)["'](?!\w)|([^\s&,)"']+)""")
_LOGIN = re.compile(r"(://[^\s/:@]*:)[^\s/]+(?=@)")
_NO_VALUE = ("", "none", "null", "true", "false")
_SHORTEST_ELSEWHERE = 6  # hiding a shorter value wherever it occurs would garble a traceback

_met: set[str] = set()


def is_secret(name: str) -> bool:
    words = " ".join(_WORD.findall(name)).lower()
    return bool(_SECRET_ENDING.search(words)) and not _PIECE_OF_TEXT.search(words)


def hide(name: str, value: object) -> bool:
    """Whether the setting ``name`` must be hidden. One that only turns something on is not."""
    if not isinstance(value, str | int) or str(value).lower() in _NO_VALUE or not is_secret(name):
        return False
    if _PLACE_IN_A_VOCABULARY.search(f"{name}={value}"):
        return False
    _met.add(str(value))
    return True


def text(value: str) -> str:
    """``value`` as valid Unicode, without our tokens, passwords in addresses or named secrets."""
    value, kept, position = _LOGIN.sub(rf"\1{HIDDEN}", value), [], 0
    for label in _LABEL.finditer(value):
        given = _VALUE.match(value, label.end())
        if label.start() >= position and given and hide(label[1], given[1] or given[2]):
            start, end = given.span(1 if given[1] else 2)
            kept += [value[position:start], HIDDEN]
            position = end
    return names.valid(_without("".join([*kept, value[position:]]), settings.tokens()))


def command(arguments: Sequence[str]) -> tuple[str, ...]:
    kept = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        name, _, value = argument.partition("=")
        if re.fullmatch(r"-[\w.-]+", before) and argument[:2] != "--" and hide(before, argument):
            kept.append(HIDDEN)
        elif re.fullmatch(r"[\w.+-]+", name) and hide(name, value):
            kept.append(f"{name}={HIDDEN}")
        else:
            kept.append(text(argument))
    return tuple(kept)


def traceback(story: str) -> str:
    """An error may quote a secret without its name, so every one that is known here is hidden."""
    for name, value in os.environ.items():
        hide(name, value)
    return text(_without(story, [each for each in set(_met) if len(each) >= _SHORTEST_ELSEWHERE]))


def _without(value: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        value = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", HIDDEN, value)
    return value
