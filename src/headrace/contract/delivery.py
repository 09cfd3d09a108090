"""How every engine calls its sinks."""

import logging
from collections.abc import Mapping

from headrace.contract.engine import Delta, Engine, Sink

logger = logging.getLogger(__name__)


def hand_over(engine: Engine, by_sink: Mapping[Sink, list[Delta]]) -> None:
    """A sink that raises loses its own requests, and disturbs no other."""
    for sink, deltas in by_sink.items():
        try:
            sink(deltas)
        except Exception:
            logger.exception("A reader failed, so its requests are dropped.")
            engine.abort(delta.id for delta in deltas)
