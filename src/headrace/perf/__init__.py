"""The load tester: measures any LLM server, and says when a measurement cannot be trusted."""

from headrace.perf.arguments import Arguments
from headrace.perf.plugins import ApiPluginBase, DatasetPluginBase, register_api, register_dataset
from headrace.perf.session import run_perf_benchmark

__all__ = [
    "ApiPluginBase",
    "Arguments",
    "DatasetPluginBase",
    "register_api",
    "register_dataset",
    "run_perf_benchmark",
]
