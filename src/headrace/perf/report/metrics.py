"""Computes metrics from the database of a run. An unknown value is None, never 0."""

import sqlite3
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from headrace.perf.options.arguments import POOLING_APIS
from headrace.perf.report.checks import Finding, self_checks
from headrace.perf.storage import database

Floats = NDArray[np.float64]

PERCENTILES = {"min": 0} | {f"{p}%": p for p in (1, 5, 10, 25, 50, 75, 90, 95, 99)} | {"max": 100}
_TIMELINE_BINS = 100
_COLUMNS = (
    *("success", "turn", "start_time", "sent_time", "completed_time", "latency"),
    *("first_chunk_latency", "time_per_output_token"),
    *("prompt_tokens", "completion_tokens", "cached_tokens"),
)


@dataclass
class Timeline:
    seconds: list[float]  # the middle of each bin
    in_flight: list[float]
    output_tokens_s: list[float]


@dataclass
class Run:
    """A finished run: its settings, metrics and self-check findings."""

    path: Path
    info: database.RunInfo
    summary: dict[str, Any]  # benchmark_summary.json
    percentiles: list[dict[str, Any]]  # benchmark_percentile.json
    means: dict[str, float | None]  # of the percentile table's columns
    findings: list[Finding]
    timeline: Timeline

    @property
    def generates(self) -> bool:
        """False for embeddings and reranking, which have no output tokens, TTFT or TPOT."""
        return self.info.arguments.get("api") not in POOLING_APIS

    def percentile(self, column: str, label: str) -> float | None:
        value: float | None = self.percentiles[list(PERCENTILES).index(label)][column]
        return value


class _ItlHistogram:
    """A histogram of inter-token latencies. Buckets are 0.1% wide and keep their own means."""

    _BUCKETS = 30_000  # from 0.1 microseconds to 12 days

    def __init__(self) -> None:
        self._counts, self._sums = np.zeros(self._BUCKETS), np.zeros(self._BUCKETS)

    def add(self, gaps_s: Floats) -> None:
        buckets = (np.log(np.clip(gaps_s * 1e7, 1, 1e13)) * 1000).astype(np.intp)
        self._counts += np.bincount(buckets, minlength=self._BUCKETS)
        self._sums += np.bincount(buckets, gaps_s, self._BUCKETS)

    def __len__(self) -> int:
        return int(self._counts.sum())

    def mean_ms(self) -> float | None:
        return 1e3 * float(self._sums.sum()) / len(self) if len(self) else None

    def percentile_ms(self, percent: float) -> float | None:
        if not len(self):
            return None
        rank = percent / 100 * (len(self) - 1)
        buckets = np.searchsorted(self._counts.cumsum(), [np.floor(rank), np.ceil(rank)], "right")
        low, high = self._sums[buckets] / self._counts[buckets]
        return 1e3 * float(low + (high - low) * (rank % 1))


def analyse(path: Path) -> Run:
    with database.open_database(path) as (db, info):
        rows = db.execute(f"SELECT {', '.join(_COLUMNS)} FROM result")
        (total,) = db.execute("SELECT count(*) FROM result").fetchone()
        table = np.fromiter(rows, (np.float64, len(_COLUMNS)), total)  # NULL becomes NaN
        all_requests = dict(zip(_COLUMNS, table.T, strict=True))
        # A slice avoids a copy when every request succeeded.
        kept = slice(None) if all_requests["success"].all() else all_requests["success"] == 1
        successful = dict(zip(_COLUMNS, table[kept].T, strict=True))
        begin = float(all_requests["start_time"].min()) if total else 0.0
        end = float(all_requests["completed_time"].max()) if total else 0.0
        gaps, timeline = _read_chunks(db, all_requests, begin, max(end, begin + 1e-9))

        samples = _samples(successful)
        means = {name: _mean(values) for name, values in samples.items()}
        means["ITL (ms)"] = gaps.mean_ms()
        percentiles = [
            {"Percentiles": label, "ITL (ms)": gaps.percentile_ms(percent)}
            | {name: _percentile(values, percent) for name, values in samples.items()}
            for label, percent in PERCENTILES.items()
        ]
        summary = _summary(info, all_requests, successful, means, end - begin, len(gaps))
        findings = self_checks(db, info, summary)
    summary["Valid"] = not any(finding.invalidates for finding in findings)
    summary["Self-checks"] = msgspec.to_builtins(findings)
    return Run(path, info, summary, percentiles, means, findings, timeline)


def _samples(successful: dict[str, Floats]) -> dict[str, Floats]:
    """Each metric's value for every request, keyed by its heading in the percentile table."""
    prompt, output = successful["prompt_tokens"], successful["completion_tokens"]
    latency = successful["latency"]
    with np.errstate(divide="ignore", invalid="ignore"):
        columns = {
            "Latency (s)": latency,
            "TTFT (ms)": 1e3 * successful["first_chunk_latency"],
            "TPOT (ms)": 1e3 * successful["time_per_output_token"],
            "Input tokens": prompt,
            "Output tokens": output,
            "Output (tok/s)": output / latency,
            "Total (tok/s)": (prompt + output) / latency,
            "Decode (tok/s)": 1 / successful["time_per_output_token"],
        }
    return {name: values[np.isfinite(values)] for name, values in columns.items()}


def _summary(
    info: database.RunInfo,
    all_requests: dict[str, Floats],
    successful: dict[str, Floats],
    means: dict[str, float | None],
    duration_s: float,
    gaps: int,
) -> dict[str, Any]:
    def per_second(total: float) -> float | None:  # one unknown count makes the total NaN
        return float(total) / duration_s if duration_s > 0 and np.isfinite(total) else None

    total, successes = len(all_requests["success"]), len(successful["success"])
    prompt, output = successful["prompt_tokens"], successful["completion_tokens"]
    streamed = np.isfinite(successful["first_chunk_latency"])
    reported = np.isfinite(successful["cached_tokens"] + prompt)
    summary = {
        "Test Duration (s)": duration_s,
        "Concurrency": info.parallel or -1,
        "Request Rate (req/s)": info.rate or -1,
        "Total Requests": total,
        "Success Requests": successes,
        "Failed Requests": total - successes,
        "Stream Requests": int(streamed.sum()),
        "Non-Stream Requests": int((~streamed).sum()),
        "Req Throughput (req/s)": per_second(successes),
        "Output Throughput (tok/s)": per_second(output.sum()),
        "Input Throughput (tok/s)": per_second(prompt.sum()),
        "Total Throughput (tok/s)": per_second(prompt.sum() + output.sum()),
        "Avg Latency (s)": means["Latency (s)"],
        "Avg TTFT (ms)": means["TTFT (ms)"],
        "Avg TPOT (ms)": means["TPOT (ms)"],
        "Avg ITL (ms)": means["ITL (ms)"],
        "Avg Input Tokens": means["Input tokens"],
        "Avg Output Tokens": means["Output tokens"],
        "Avg Decoded Tok/Iter": _ratio(np.maximum(output[streamed] - 1, 0).sum(), gaps),
        "KV Cache Hit Rate (%)": _ratio(
            100 * successful["cached_tokens"][reported].sum(), prompt[reported].sum()
        ),
        "Client CPU (%)": 100 * info.client_cpu_share,
        "Client Lag p99 (ms)": 1e3 * info.client_lag_p99_s,
    }
    if (info.rate or info.is_trace) and total:
        due, sent = (
            all_requests[name][all_requests["turn"] == 0] for name in ("start_time", "sent_time")
        )
        summary["Offered Rate (req/s)"] = info.rate or _ratio(len(due) - 1, np.ptp(due))
        summary["Achieved Rate (req/s)"] = _ratio(len(sent) - 1, np.ptp(sent))
        summary["Avg Queue Wait (ms)"] = _mean(1e3 * (sent - due))
    if successful["turn"].any():
        ttft_ms, later = 1e3 * successful["first_chunk_latency"], successful["turn"] > 0
        summary["Avg Turns/Request"] = _mean(successful["turn"] + 1)
        summary["Avg First-Turn TTFT (ms)"] = _mean(ttft_ms[~later & streamed])
        summary["Avg Subsequent-Turn TTFT (ms)"] = _mean(ttft_ms[later & streamed])
    if info.goodput_limits_s:
        met = _count_within_limits(successful, info.goodput_limits_s)
        summary["Goodput (req/s)"] = per_second(met)
        summary["Good Requests (%)"] = _ratio(100 * met, total)
    return summary


def _count_within_limits(successful: dict[str, Floats], limits_s: dict[str, float]) -> float:
    """How many requests met every limit; NaN if a limit is on something that was not measured."""
    # A reply of one token or one chunk has no TPOT, so it meets any TPOT limit.
    tokens, tpot = successful["completion_tokens"], successful["time_per_output_token"]
    no_tpot = (tokens <= 1) | (
        np.isfinite(tokens + successful["first_chunk_latency"]) & np.isnan(tpot)
    )
    measured = {
        "ttft": successful["first_chunk_latency"],
        "tpot": np.where(no_tpot, 0.0, tpot),
        "e2el": successful["latency"],
    }
    margin = np.min([limit - measured[name] for name, limit in limits_s.items()], axis=0)
    return np.nan if np.isnan(margin).any() else float((margin >= 0).sum())


def _read_chunks(
    db: sqlite3.Connection, all_requests: dict[str, Floats], begin: float, end: float
) -> tuple[_ItlHistogram, Timeline]:
    """Compute the ITL histogram and the timeline from the stored gaps between chunks."""
    edges = np.linspace(begin, end, _TIMELINE_BINS + 1)
    gaps, tokens = _ItlHistogram(), np.zeros(_TIMELINE_BINS)
    decode = msgspec.json.Decoder(list[float]).decode
    cursor = db.execute(
        "SELECT start_time + coalesce(first_chunk_latency, latency), "
        "coalesce(completion_tokens, 0), inter_token_latencies FROM result WHERE success"
    )
    while rows := cursor.fetchmany(256):
        first, counts, texts = zip(*rows, strict=True)
        lists = [decode(text) for text in texts]
        sizes = np.array([len(gaps_s) for gaps_s in lists])
        flat = np.fromiter(chain.from_iterable(lists), np.float64)
        gaps.add(flat)
        # A chunk arrives at its request's first-chunk time plus the gaps so far.
        # A request's tokens are spread evenly over its chunks.
        elapsed = np.concatenate([[0.0], flat.cumsum()])
        later = elapsed[1:] + np.repeat(first - elapsed[sizes.cumsum() - sizes], sizes)
        each = counts / (sizes + 1)
        times = np.concatenate([first, later]).clip(begin, end)
        weights = np.concatenate([each, np.repeat(each, sizes)])
        tokens += np.histogram(times, _TIMELINE_BINS, (begin, end), weights=weights)[0]
    middles = (edges[1:] + edges[:-1]) / 2
    sent, done = (np.sort(all_requests[name]) for name in ("sent_time", "completed_time"))
    in_flight = np.searchsorted(sent, middles) - np.searchsorted(done, middles)
    rates = tokens / np.diff(edges)
    return gaps, Timeline((middles - begin).tolist(), in_flight.tolist(), rates.tolist())


def _mean(values: Floats) -> float | None:
    return float(values.mean()) if len(values) else None


def _percentile(values: Floats, percent: float) -> float | None:
    return float(np.percentile(values, percent)) if len(values) else None


def _ratio(top: float, bottom: float) -> float | None:
    return float(top / bottom) if bottom > 0 and np.isfinite(top) else None
