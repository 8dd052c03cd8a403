"""The server logs warnings as text for a person, or every event as JSON for a machine."""

import json
import logging
from datetime import UTC, datetime

_FIELDS = ("event", "run", "writer", "epoch")
"""What a call may give in ``extra``."""


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **{name: getattr(record, name) for name in _FIELDS if hasattr(record, name)},
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


def configure(as_json: bool) -> None:
    if not as_json:
        logging.basicConfig(format="%(asctime)s jax-monitor: %(message)s")
        return
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter())
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("monitor_server").setLevel(logging.INFO)
