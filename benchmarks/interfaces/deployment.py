"""One model behind every interface. Each process starts when it is first needed."""

import json
import subprocess
from contextlib import ExitStack
from functools import cached_property
from http.client import HTTPConnection

from benchmarks.harness import cluster, servers
from benchmarks.harness.workloads import EMBEDDER
from headrace import LLM
from headrace.lang import RuntimeEndpoint

MAX_NUM_SEQS = 64
_LORA_ROUTES = "--allow-runtime-lora-updating"


def post(connection, path, data):
    connection.request("POST", path, data, {"Content-Type": "application/json"})
    reply = connection.getresponse()
    content = reply.read()
    assert reply.status == 200 and b'"error":{' not in content, content[-500:]
    return content


def write_lines(process, lines):
    process.stdin.write("\n".join([*lines, ""]).encode())
    process.stdin.flush()


def converse(chat, lines, answers):
    write_lines(chat, ["/clear", *lines])
    for _ in range(answers):
        assert any(b"was cut short" in line for line in chat.stdout)


def _flag(name, value):
    name = name.replace("_", "-")
    return f"--{'no-' * (not value)}{name}" if isinstance(value, bool) else f"--{name}={value}"


class Deployment(ExitStack):
    """Leaving it stops them all."""

    def __init__(self, arguments, folder):
        super().__init__()
        self.folder, self.arguments = folder, arguments | {"max_num_seqs": MAX_NUM_SEQS}
        self.adapters = self.arguments.pop("adapters", {})  # paths, by name
        self._chats = {}

    @cached_property
    def llm(self):
        return self.enter_context(LLM(**self.arguments))

    @cached_property
    def server(self):
        words = ["serve", self.arguments["model"], *self._flags, "--zmq-server-port", 0]
        return self._started(cluster.headrace(*words, _LORA_ROUTES))

    @cached_property
    def endpoint(self):
        return RuntimeEndpoint(f"http://127.0.0.1:{self.server.port}")

    @cached_property
    def router(self):
        return self._started(cluster.router([], [self.server], _LORA_ROUTES))

    @cached_property
    def several(self):
        """Beside an embedder that stays idle."""
        lines = [f"{name} = {json.dumps(value)}" for name, value in self.arguments.items()]
        lines += ["[[models]]", f'model = "{EMBEDDER}"', 'served_model_name = "other"']
        (path := self.folder / "models.toml").write_text("\n".join(["[[models]]", *lines]))
        return self._started(cluster.headrace("serve", path, _LORA_ROUTES))

    @cached_property
    def batch(self):
        """It reads and writes pipes, so one start serves every measurement."""
        words = ["-i", "/dev/stdin", "-o", "/dev/stdout", "--model", self.arguments["model"]]
        words += [f"--lora-modules={name}={path}" for name, path in self.adapters.items()]
        return self._piped("run-batch", *words, stderr=subprocess.DEVNULL)

    def chat(self, max_tokens):
        if max_tokens not in self._chats:
            words = [self.arguments["model"], "--temperature=0", f"--max-tokens={max_tokens}"]
            self._chats[max_tokens] = self._piped("chat", *words, stderr=subprocess.STDOUT)
            converse(self._chats[max_tokens], ["Hello."], 1)
        return self._chats[max_tokens]

    @property
    def _flags(self):
        return [_flag(name, value) for name, value in self.arguments.items() if name != "model"]

    def _started(self, starting):
        server = self.enter_context(starting)
        connection = HTTPConnection("127.0.0.1", server.port)
        for name, path in self.adapters.items():
            body = json.dumps({"lora_name": name, "lora_path": path})
            post(connection, "/v1/load_lora_adapter", body)
        connection.close()
        return server

    def _piped(self, *words, stderr):
        """The command ends when its input is closed."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr}
        return self.enter_context(
            subprocess.Popen([servers.HEADRACE, *words, *self._flags], **pipes)
        )
