"""Writes the result files and prints the results."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from headrace.contract.errors import SettingsError
from headrace.perf import store, tables
from headrace.perf.metrics import Run, analyse
from headrace.perf.report import render_report


def finish_run(path: Path, brief: bool) -> Run:
    run = analyse(path)
    _write_json(path.with_name("benchmark_summary.json"), run.summary)
    _write_json(path.with_name("benchmark_percentile.json"), run.percentiles)
    _write_json(path.with_name("benchmark_args.json"), run.info.arguments)
    (_print_briefly if brief else _print_run)(_console(), run)
    return run


def finish_session(folder: Path, runs: list[Run], searches: list[dict[str, Any]]) -> None:
    series = {runs[0].info.name: runs}
    closing = [tables.overview(series)] if len(runs) > 1 else []
    if searches:
        _write_json(folder / "sla_summary.json", searches)
        closing.append(tables.sla(searches))
    report = folder / "perf_report.html"
    report.write_text(render_report(series, closing[1:] if len(runs) > 1 else closing), "utf-8")
    with (folder / "performance_summary.txt").open("w", encoding="utf-8") as file:
        saved = Console(file=file, width=120, color_system=None)
        for run in runs:
            _print_run(saved, run)
        for table in closing:
            _print_table(saved, table)
    console = _console()
    for table in closing:
        _print_table(console, table)
    console.print(_text(f"\nReport: {report}"), soft_wrap=True)


def compare(paths: list[str], html: str | None) -> None:
    """Print runs side by side, load by load. Each path is a database, or a folder above some."""
    found = [[analyse(file) for file in _databases(Path(path).expanduser())] for path in paths]
    names = [runs[0].info.name for runs in found]
    if len(set(names)) < len(names):
        names = [f"{number}. {name}" for number, name in enumerate(names, 1)]
    series = dict(zip(names, found, strict=True))

    by_load: dict[str, dict[str, Run]] = {}
    one_each = all(len(runs) == 1 for runs in found)
    for name, runs in series.items():
        seen: Counter[str] = Counter()
        for run in runs:
            load = "" if one_each else tables.load_of(run)
            seen[load] += 1
            label = f"{name} #{seen[load]}" if seen[load] > 1 else name
            by_load.setdefault(load, {})[label] = run
    compared = [tables.side_by_side(runs) for runs in by_load.values() if len(runs) > 1]

    console = _console()
    for name, path in zip(names, paths, strict=True):
        console.print(_text(f"{name}: {path}"), soft_wrap=True)
    for table in compared if one_each and compared else [tables.overview(series), *compared]:
        _print_table(console, table)
    for name, runs in series.items():
        for run in runs:
            for finding in run.findings:
                if finding.invalidates:
                    console.print(_text(f"{name}, {tables.load_of(run)}: {finding.message}", "red"))
    if html:
        try:
            with open(html, "x", encoding="utf-8") as file:
                file.write(render_report(series, compared))
        except OSError as error:
            raise SettingsError(
                f"Cannot write {html}: {error.strerror}. Name a new file."
            ) from None
        console.print(_text(f"Report: {html}"), soft_wrap=True)


def _databases(path: Path) -> list[Path]:
    files = [path] if path.is_file() else list(path.rglob(store.FILE_NAME))
    if not files:
        raise SettingsError(f"There is no {store.FILE_NAME} in {path}. Give a results folder.")
    return sorted(files, key=lambda file: (file.stat().st_mtime_ns, file))


def _write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", "utf-8")


def _console() -> Console:
    console = Console()
    return console if console.is_terminal else Console(width=120)


def _text(text: str, style: str = "") -> Text:
    """Names and errors come from outside: neither markup nor escape codes may take effect."""
    return Text("".join(c if c.isprintable() or c == "\n" else " " for c in text), style)


def _print_run(console: Console, run: Run) -> None:
    console.print(_text(f"\n{run.info.name}: {tables.load_of(run)}", "bold"))
    grid = rich.table.Table.grid(padding=(0, 2), pad_edge=True)
    for _ in range(2):
        grid.add_column()
        grid.add_column(justify="right")
    figures = tables.headlines(run)
    half = (len(figures) + 1) // 2
    for left, right in zip(figures[:half], [*figures[half:], ("", "")], strict=False):
        grid.add_row(*left, *right)
    console.print(grid)
    _print_table(console, tables.distributions(run))
    style = "bold green" if run.summary["Valid"] else "bold red"
    console.print(_text(f"Self-checks: {tables.verdict(run)}", style))
    notes = rich.table.Table.grid(padding=(0, 2), pad_edge=True)
    notes.add_column()
    notes.add_column(overflow="fold")
    for finding in run.findings:
        mark = _text("invalid", "red") if finding.invalidates else _text("note", "yellow")
        notes.add_row(mark, _text(finding.message))
    console.print(notes)


def _print_briefly(console: Console, run: Run) -> None:
    table = tables.overview({"": [run]})
    load, *cells = table.rows[0]
    pairs = zip(table.headings[1:], cells, strict=True)
    console.print(_text(f"{load}: " + ", ".join(map(" ".join, pairs))), soft_wrap=True)


def _print_table(console: Console, table: tables.Table) -> None:
    shown = rich.table.Table(box=rich.box.SIMPLE_HEAD, collapse_padding=True, show_edge=False)
    for index, heading in enumerate(table.headings):
        whole = not index and all(len(row[0]) <= 26 for row in table.rows)  # a short label
        side: Any = "right" if index else "left"
        shown.add_column(_text(heading), justify=side, overflow="fold", no_wrap=whole)
    for row in table.rows:
        shown.add_row(*map(_text, row))
    console.print("", shown, "")
