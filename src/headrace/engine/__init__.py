"""The engine that runs in this process: scheduler, page pool, prefix cache and step loop."""

from headrace.engine.start import start_engine

__all__ = ["start_engine"]
