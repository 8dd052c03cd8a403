"""The one rule for what is a secret, in any text of a run. Client and server both apply it.

A value is a secret if its name ends in a word such as ``password`` or ``token``, if it is the part
of an address that lets one in, or if it has the form of a well-known service's key. In machine
learning a token is more often a piece of text, and a key a random seed, so ``pad_token``,
``max_tokens`` and ``rng_key`` are ordinary settings.

Anyone's text comes here, so no pattern may read the same stretch of it again and again.
"""

import os
import re
from collections import deque
from collections.abc import Iterable, Sequence
from typing import TypeVar

from pydantic import JsonValue

from monitor_core import names, settings
from monitor_core.protocol import limits
from monitor_core.protocol.messages import Hello
from monitor_core.protocol.records import FrameMetadata, RunUpdate

HIDDEN = "***"

# Names.
_NAME_CHARS = 80  # of its end, which is all that matters
_HINT = re.compile("pass|pwd|secret|auth|cred|token|key|hook|cookie")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_ENDING = re.compile(
    r"(?:(?:password|passwd|passphrase|secret|credential|cookie|webhook(?: ?url)?"
    r"|(?:api|auth|access|refresh|bearer|hf) ?token"
    r"|(?:api|access|secret|private|account|license|signing|encryption|wandb) ?key)s?"
    r"|authorization|\btoken| pwd|\b(?:db|smtp|ftp|proxy|user|admin) pass)$"
)
_ORDINARY = re.compile(
    r"\b(?:bos|eos|eot|eod|sos|pad|padding|unk|unknown|sep|cls|class|mask|start|end|stop|special"
    r"|first|last|next|per|image|blank|space|prefix|suffix|placeholder|target) token$"
    r"|^(?:n|num|max|min) .*s$"
)
_PLACE_OR_RATE = re.compile(r"(?i)(?:[^=]*[a-z][-_ ]?token=\d{1,6}|[^=]*token=\d+\.\d+)")
_NO_VALUE = ("", "none", "null", "true", "false", "???", HIDDEN)

# Names with their values in a text: a=1, a = 1, a: 1, "a": 1, --a 1 and '--a', '1'.
_LABEL = re.compile(
    r"""(?<![\w-])(?:(-[\w.-]{1,80}+)(?:["'], ?(?=["'](?!--))| ++(?![-=]))"""
    r"""|([\w-]{1,80}+)(?:\\?["'])?([ \t]*+(?:=(?!=)|:(?![:/]))[ \t]*+))"""
)
_WORD_BEFORE = re.compile(r"[A-Za-z]+ $")
_QUOTED = re.compile(r"""b?(\\?["'])((?:(?!\1(?!\w))\\?.)*+)""")
_BARE = re.compile(
    r"""(?i:(?:bearer|basic|token|bot) +)?((?:[^]\s&,)}"']|[]&,)}](?![\w-]+=)\w)++)"""
)
_IN_A_QUERY = re.compile(r"""([^\s&)"']++)""")
_BRACKET = re.compile(r"""[][{}()]|"[^"\n]*+"|'[^'\n]*+'""")
_CODE = re.compile(r"[\w.]+[(\[]")

# Secrets that show by their form. Each keeps its first group, and loses the rest.
_IN_URL = r"""[^\s"'<>)\]]"""
_FORMS = [
    re.compile(pattern)
    for pattern in (
        r"(://)[^\s/:@]++(?=:(?:x-oauth-basic)?@)",
        r"(://[^\s/:@]*+:)(?!x-oauth-basic@)[^\s/]+(?=@)",
        r"((?:http|ws)s?://)[^\s/:@?#]++(?=@)",
        rf"(?i)([?&](?:[\w-]{{0,20}}signature|sig|auth|jwt|key(?==[\w-]{{16}}))=)(?:(?!&){_IN_URL})++",
        rf"(://(?:hooks\.[\w.-]{{1,80}}|[\w.-]{{0,80}}webhook[\w.-]{{0,80}}|ntfy\.sh|hc-ping\.com"
        rf"|api\.telegram\.org|maker\.ifttt\.com)(?::\d+)?/){_IN_URL}++",
        rf"(/(?:web)?hooks?/)(?=(?:\d{{1,30}}/)?[\w@-]{{20}}|(?<=/api/webhooks/)){_IN_URL}++",
        rf"(\b(?:slack|discord|tgram|msteams|workflows|gchat|pover|pbul|ntfys?|gotifys?|mmosts?)://)"
        rf"{_IN_URL}++",
        r"(\bBearer +)(?=[a-z]{0,80}[A-Z\d_-])[\w.~+/=-]{6,}+",
        r"()\b(?:(?:hf_|gh[opsur]_|sk-)[A-Za-z\d]{30,}+|(?:github_pat_|glpat-|sk-proj-|sk-ant-"
        r"|xox[abprs]-)[\w-]{20,}+)",
        r"(-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----)(?:[^-*]|-(?!----))++",
    )
]

_SHORTEST_ELSEWHERE = 6  # hiding a shorter value wherever it occurs would garble a traceback
_met: deque[str] = deque(maxlen=1_024)
_REMEMBERED_CHARS = 4_096

_Item = TypeVar("_Item", bound=JsonValue)


def text(value: str) -> str:
    """``value`` as valid Unicode, without its secrets."""
    if value.isalnum() and len(value) < 30:  # as most of a config is
        return HIDDEN if value in settings.tokens() else value
    value = _without_named(value)
    for form in _FORMS:
        value = form.sub(rf"\1{HIDDEN}", value)
    return names.valid(_without(value, settings.tokens()))


def name(value: str) -> str:
    """A run's name or a tag. The stars may be longer than what they hide."""
    return text(value)[: limits.NAME_CHARS]


def config(value: JsonValue, under: str = "") -> JsonValue:
    """All that lies under a secret's name is secret."""
    if isinstance(value, dict):
        items: dict[str, JsonValue] = {}
        inherits = _is_secret(under)
        for key, item in value.items():
            label = text(key)
            while label in items:
                label += f"'{len(items)}"
            items[label] = config(item, under if inherits else key)
        return items
    if isinstance(value, list):
        under = under if _is_secret(under) else ""
        return [config(item, under) for item in _without_options(value)]
    if under and _hide(under, value):
        return HIDDEN
    return text(value) if isinstance(value, str) else value


def command(arguments: Sequence[str]) -> tuple[str, ...]:
    return tuple(map(text, _without_options(arguments)))


def update(given: RunUpdate) -> RunUpdate:
    return RunUpdate(
        config=config(given.config),
        tags=given.tags and tuple(map(name, given.tags)),
        note=given.note and text(given.note)[: limits.NOTE_CHARS],
    )


def hello(given: Hello) -> Hello:
    """For the server, whose writer may be a spool of an earlier release, or another program."""
    origin = {"config": config(given.origin.config), "command": command(given.origin.command)}
    return given.model_copy(
        update={
            "name": given.name and name(given.name),
            "origin": given.origin.model_copy(update=origin),
        }
    )


def metadata(given: FrameMetadata) -> FrameMetadata:
    """For the server, as ``hello`` is."""
    if (ending := given.ending) and ending.error:
        ending = ending.model_copy(update={"error": text(ending.error)})
    revisions = tuple(map(update, given.revisions))
    return given.model_copy(update={"ending": ending, "revisions": revisions})


def traceback(whole: str) -> str:
    """An error may quote a secret without its name, so every one that is known here is hidden.

    A run keeps only the end of a long one.
    """
    for variable, value in os.environ.items():
        _hide(variable, value)
    return text(_without(whole[-limits.MIB :], set(_met)))


def _is_secret(label: str) -> bool:
    if not _HINT.search((label := label[-_NAME_CHARS:]).lower()):
        return False
    words = " ".join(_WORD.findall(label)).lower()
    return bool(_SECRET_ENDING.search(words)) and not _ORDINARY.search(words)


def _hide(label: str, value: object) -> bool:
    """Whether the setting must be hidden. One that only turns something on is not."""
    if not (isinstance(value, str | int) and _is_secret(label)):
        return False
    secret = str(value)
    if secret.lower() in _NO_VALUE or _PLACE_OR_RATE.fullmatch(f"{label[-8:]}={secret}"):
        return False
    if _SHORTEST_ELSEWHERE <= len(secret) <= _REMEMBERED_CHARS:
        _met.append(secret)
    return True


def _without_options(arguments: Sequence[_Item]) -> list[_Item | str]:
    """In a list, an option's value is a whole item, or the whole rest of one."""
    kept: list[_Item | str] = list(arguments)
    option = ""
    for at, argument in enumerate(arguments):
        word = argument if isinstance(argument, str) else ""
        label, _, value = word.partition("=")
        if option and not word.startswith("--") and _hide(option, argument):
            kept[at] = HIDDEN
        elif value and re.fullmatch(r"[\w.+-]+", label) and _hide(label, value):
            kept[at] = f"{label}={HIDDEN}"
        option = word if word[:1] == "-" and re.fullmatch(r"[\w.-]+", word) else ""
    return kept


def _without_named(value: str) -> str:
    kept, position, start = [], 0, 0
    while label := _LABEL.search(value, start):
        start = label.end()
        if span := _secret_after(label):
            kept += [value[position : span[0]], HIDDEN]
            position = start = span[1]
    return "".join([*kept, value[position:]])


def _secret_after(label: re.Match[str]) -> tuple[int, int] | None:
    value, at, called, sign = label.string, label.end(), label[1] or label[2], label[3] or ""
    if not _HINT.search(called.lower()):
        return None
    if before := _WORD_BEFORE.search(value, max(label.start() - 16, 0), label.start()):
        phrase = before[0] + called  # as in "API key: x", and in "loss per token: 2"
        if called.lower() in ("key", "keys") or (called == "token" and ":" in sign):
            called = phrase
    if not _is_secret(called):
        return None
    if value.startswith(("[", "{", "("), at):
        return at, _end_of_brackets(value, at)
    if quoted := _QUOTED.match(value, at):
        return quoted.span(2) if _hide(called, quoted[2]) else None
    if sign.startswith(" =") and (called == "token" or _CODE.match(value, at)):
        return None  # a line of a program
    bare = (_IN_A_QUERY if value.endswith(("?", "&"), 0, label.start()) else _BARE).match(value, at)
    return bare.span(1) if bare and _hide(called, bare[1]) else None


def _end_of_brackets(value: str, start: int) -> int:
    depth = 0
    for found in _BRACKET.finditer(value, start):
        depth += (found[0] in "[{(") - (found[0] in "]})")
        if not depth:
            return found.end()
    return len(value)


def _without(value: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        if secret in value:
            value = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", HIDDEN, value)
    return value
