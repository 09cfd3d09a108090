"""`headrace serve`: the HTTP API, over an engine in a child process."""

from typing import Annotated

import typer

from headrace.cli.engine_flags import with_engine_flags
from headrace.cli.server_flags import with_server_flags
from headrace.contract.settings import EngineSettings
from headrace.server.options import ServerOptions


@with_engine_flags
@with_server_flags()
def serve(
    settings: EngineSettings,
    options: ServerOptions,
    enable_auto_tool_choice: Annotated[
        bool, typer.Option("--enable-auto-tool-choice", help="Tool calls are always available.")
    ] = False,
) -> None:
    """Serve MODEL to OpenAI, Anthropic and Triton clients."""
    from headrace.cluster.process import start_engine_process
    from headrace.server.run import serve_http

    serve_http(lambda: start_engine_process(settings), options, settings)
