"""Keeps what checks need not work out again. That saves time, and never changes a finding."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from monitor_core.analysis import Work

_Model = TypeVar("_Model", bound=BaseModel)


class Memo:
    """Holds one value for each key, and gives it back only for the same ``version``."""

    def __init__(self, saved: bytes | None = None) -> None:
        self._saved: dict[str, tuple[str, str]] = {}
        self._values: dict[str, tuple[str, Any]] = {}
        self._under_way: dict[str, Work[Any]] = {}
        with suppress(ValueError, TypeError, AttributeError):
            self._saved = {key: (a, b) for key, (a, b) in json.loads(saved or "{}").items()}

    def get(self, key: str, kind: type[_Model], version: object = None) -> _Model | None:
        if key not in self._values and key in self._saved:
            known, text = self._saved.pop(key)
            with suppress(ValidationError):
                self._values[key] = known, kind.model_validate_json(text)
        known, value = self._values.get(key, ("", None))
        return value if known == repr(version) else None

    def put(self, key: str, value: _Model, version: object = None) -> _Model:
        """Later changes to ``value`` are kept too."""
        self._values[key] = repr(version), value
        return value

    def recall(
        self, key: str, kind: type[_Model], version: object, work: Callable[[], Work[_Model]]
    ) -> Work[_Model]:
        """The value, worked out if need be. Checks that ask at the same time share the work."""
        while (value := self.get(key, kind, version)) is None:
            job = self._under_way.pop(key, None) or work()
            try:
                next(job)
            except StopIteration as end:
                self.put(key, end.value, version)
            else:
                self._under_way[key] = job
                yield
        return value

    def dump(self) -> bytes:
        values = {key: (v, value.model_dump_json()) for key, (v, value) in self._values.items()}
        return json.dumps(self._saved | values, sort_keys=True).encode()
