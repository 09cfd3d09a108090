"""`headrace run-batch`: a file of requests in, a file of results out."""

import gc
import os
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from headrace.cli.engine_flags import with_engine_arguments
from headrace.cli.help import GroupedCommand
from headrace.cli.server_flags import max_logprobs_flag
from headrace.contract.errors import SettingsError
from headrace.contract.settings import EngineSettings, parse_settings
from headrace.server.options import ServerOptions

if TYPE_CHECKING:
    from headrace.server.batch.runner import BatchRunner, Outcome


@click.command(cls=GroupedCommand)
@with_engine_arguments
@click.option(
    "--input-file",
    "-i",
    type=click.Path(path_type=Path),
    required=True,
    help="Requests in OpenAI's batch format, one a line.",
)
@click.option(
    "--output-file",
    "-o",
    type=click.Path(path_type=Path),
    required=True,
    help="Results are appended here as they finish.",
)
@click.option("--model", required=True, help="A Hugging Face name, or a folder.")
@max_logprobs_flag
def run_batch(
    flags: dict[str, Any], input_file: Path, output_file: Path, model: str, max_logprobs: int
) -> None:
    """Answer a file of requests. The same command resumes a run that was stopped."""
    settings = parse_settings(flags | {"model": model})
    if input_file.is_file() and output_file.is_file() and os.path.samefile(input_file, output_file):
        raise SettingsError("The output file is the input file. Choose another.")
    began = time.perf_counter()
    try:
        runner = _run(settings, ServerOptions(max_logprobs=max_logprobs), input_file, output_file)
    except KeyboardInterrupt:
        click.echo("Stopped. The finished rows are saved, and the same command resumes.", err=True)
        raise
    counts = runner.outcomes
    earlier = f", {counts['skipped']} were done before" if counts["skipped"] else ""
    click.echo(
        f"{counts['succeeded']} succeeded and {counts['failed']} failed in "
        f"{time.perf_counter() - began:.1f} s{earlier}. The results are in {output_file}.",
        err=True,
    )
    if runner.first_error:
        click.echo(f"The first failure: {runner.first_error}", err=True)
        if not (counts["succeeded"] or counts["skipped"]):
            sys.exit(1)


def _run(
    settings: EngineSettings, options: ServerOptions, input_file: Path, output_file: Path
) -> "BatchRunner":
    import uvloop

    from headrace.api.async_llm import AsyncLLM
    from headrace.server.batch.results import ResultFile
    from headrace.server.batch.rows import InputFile
    from headrace.server.batch.runner import URLS, BatchRunner
    from headrace.server.hosting import HostedEngine
    from headrace.server.registry import ModelRegistry
    from headrace.system.progress import Bar

    with ExitStack() as stack:
        rows = stack.enter_context(closing(InputFile(input_file, URLS)))
        if (total := rows.count_rows()) == 0:
            raise SettingsError(f"{input_file} holds no requests. Check the input's path.")
        results = stack.enter_context(closing(ResultFile(output_file, settings)))
        llm = AsyncLLM.from_settings(settings)
        host = HostedEngine(llm.frontend.engine, settings, llm)
        registry = stack.enter_context(closing(ModelRegistry([host])))
        bar = stack.enter_context(Bar(total=total, unit="row", smoothing=0, disable=None))

        def on_row(outcome: "Outcome") -> None:
            if outcome == "skipped" and not bar.disable:
                bar.initial += 1  # so that it counts for no speed
            bar.update()

        runner = BatchRunner(registry, options, results, on_row)
        gc.freeze()  # keeps what was imported and loaded out of later collections
        uvloop.run(runner.run(rows))
    return runner
