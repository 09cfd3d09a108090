import shutil
import subprocess

import pytest

from tests.cluster.support import Cluster


@pytest.fixture
def cluster():
    with Cluster() as workers:
        yield workers


@pytest.fixture
def namespaces(cluster):
    """Two machines, joined by a cable and to nothing else. Each is a command prefix."""
    if not shutil.which("ip") or subprocess.run("unshare -n true", shell=True).returncode:
        pytest.skip("network namespaces are not allowed here")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    holders = [
        cluster.enter_context(subprocess.Popen(["unshare", "-n", "sh", "-c", "echo; cat"], **pipes))
        for _ in "ab"
    ]
    for holder in holders:
        holder.stdout.readline()
    prefixes = [["nsenter", "-n", "-t", str(holder.pid)] for holder in holders]
    cable = f"ip link add end type veth peer name end netns {holders[1].pid}"
    subprocess.run([*prefixes[0], *cable.split()], check=True)
    for number, prefix in enumerate(prefixes, 1):
        steps = (
            f"ip addr add 192.0.2.{number}/24 dev end && ip link set end up && ip link set lo up"
        )
        subprocess.run([*prefix, "sh", "-c", steps], check=True)
    return prefixes
