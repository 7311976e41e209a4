"""Log lines in the shapes that Kubernetes components write, so that existing pipelines read them."""

import json
import logging
import sys
import time

EACH_VOLUME = 15  # The log level of -v=2, between debug and info.
_ESCAPES = {code: repr(chr(code))[1:-1] for code in (*range(32), *range(127, 160), 0x2028, 0x2029)}


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        """Users' text cannot start a line of its own."""
        severity = "E" if record.levelno >= logging.ERROR else "W" if record.levelno >= logging.WARNING else "I"
        moment = time.strftime("%m%d %H:%M:%S", time.localtime(record.created))
        head = f"{severity}{moment}.{int(record.created % 1 * 1e6):06d} {record.process:7d}"
        line = f"{head} {record.filename}:{record.lineno}] {record.getMessage().translate(_ESCAPES)}"
        if record.exc_info:
            line += "\n\t" + self.formatException(record.exc_info).replace("\n", "\n\t")
        return line


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "ts": round(record.created * 1000, 3),
            "caller": f"{record.filename}:{record.lineno}",
            "level": "info" if record.levelno < logging.WARNING else record.levelname.lower(),
            "msg": record.getMessage(),
        }
        return json.dumps(fields | ({"err": self.formatException(record.exc_info)} if record.exc_info else {}))


def configure(verbosity: int = 0, style: str = "text") -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Json() if style == "json" else _Text())
    # Libraries stay at warnings: their debug lines may hold headers.
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    level = logging.DEBUG if verbosity >= 4 else EACH_VOLUME if verbosity >= 2 else logging.INFO
    logging.getLogger("provisioner").setLevel(level)
