"""What an engine's child process runs."""

from headrace.cluster.child import run_as_child
from headrace.cluster.process import EngineJob
from headrace.cluster.worker import Worker


def start(job: EngineJob) -> str:
    from headrace.engine import start_engine

    engine = start_engine(job.settings)
    return Worker(engine, job.endpoint, job.settings.engine_timeout).endpoint


if __name__ == "__main__":
    run_as_child(EngineJob, start)
