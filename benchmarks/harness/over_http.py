"""Scores a workload against a server, with `headrace perf` as the client."""

import contextlib
import io
import json
import sqlite3
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import workloads
from benchmarks.harness.workloads import Workload
from headrace.perf import run_perf_benchmark


def request_body(workload: Workload, request: workloads.Request) -> dict:
    if not workload.is_chat:
        return {"prompt": request.text, "max_tokens": request.max_tokens, "ignore_eos": True}
    body = {
        "messages": [{"role": "user", "content": request.text}],
        "max_tokens": request.max_tokens,
    }
    if workload.schema:
        schema = {"name": "record", "strict": True, "schema": workload.schema}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    return body


def run_perf(url: str, bodies: list[dict], parallel: int, folder: Path, **options: object) -> dict:
    """Sends each body once with `headrace perf`. Returns its result, which `folder` holds."""
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as dataset:
        dataset.writelines(json.dumps(body) + "\n" for body in bodies)
        dataset.flush()
        options |= {
            "url": url,
            "dataset_path": dataset.name,
            "number": len(bodies),
            "parallel": parallel,
            "total_timeout": 1800,
            "no_test_connection": True,
            "outputs_dir": folder.parent,
            "name": folder.name,
            "no_timestamp": True,
        }
        with contextlib.redirect_stdout(io.StringIO()):
            (result,) = run_perf_benchmark(options).values()
    return result


def measure(url: str, model: str, workload: Workload, folder: Path) -> float:
    """The workload's score. Exits unless the server did exactly the work that was asked."""
    url += f"/v1/{'chat/' if workload.is_chat else ''}completions"
    bodies = [request_body(workload, request) for request in workload.requests]
    result = run_perf(url, bodies, workload.concurrency, folder, model=model)
    with contextlib.closing(sqlite3.connect(result["folder"] / "benchmark_data.db")) as db:
        rows = db.execute(
            "SELECT error, prompt_tokens, completion_tokens, response FROM result "
            "ORDER BY conversation"
        ).fetchall()
    if fault := find_fault(workload, rows):
        sys.exit(f"{folder.name} on {workload.name}: {fault}. See {result['folder']}.")
    for finding in result["metrics"]["Self-checks"]:
        if finding["invalidates"] and workload.name != "warmup":
            print(f"  {folder.name} on {workload.name}: {finding['message']}", file=sys.stderr)
    return workload.score(result["metrics"]["Test Duration (s)"], sum(row[2] for row in rows))


def find_fault(workload: Workload, rows: list[tuple]) -> str | None:
    """Describe the first request that failed or differs from what was asked, if any."""
    for request, (error, *counts, response) in zip(workload.requests, rows, strict=True):
        asked = [len(request.ids), request.max_tokens]
        if error:
            return f"a request failed: {error}"
        if not workload.is_chat and counts != asked:
            return f"asked for {asked} tokens in and out, and got {counts}"
        finished = counts[1] < request.max_tokens  # a small model may ramble until it is cut off
        if workload.schema and finished and not workloads.fits_schema(json.loads(response)[0]):
            return f"a reply does not fit the schema: {response}"
    return None
