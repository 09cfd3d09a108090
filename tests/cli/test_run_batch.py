import fcntl
import json
import os
import signal
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from headrace.api.frontend import Frontend
from headrace.cli import app
from headrace.contract.errors import SettingsError
from headrace.contract.settings import EngineSettings
from headrace.server.batch import rows
from headrace.server.batch.results import ResultFile
from headrace.server.batch.runner import URLS
from tests.support.engines import wait_until
from tests.support.scripted import ScriptedEngine


def request(id, text="Hi", url="/v1/chat/completions", **body):
    body = {"messages": [{"role": "user", "content": text}]} | body
    return json.dumps({"custom_id": id, "method": "POST", "url": url, "body": body})


class Batch:
    """Runs the command on an engine that answers with the user's own words."""

    def __init__(self, folder):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.script = lambda r: self.engine.tokenizer.decode(r.token_ids).split("\n")[1]
        self.files_digest = "first"

    def start(self, settings):
        self.engine = ScriptedEngine(self.script, max_num_seqs=2)
        self.engine.info = replace(self.engine.info, files_digest=self.files_digest)
        return Frontend(self.engine, settings)

    def run(self, *lines, model="scripted", flags=""):
        if lines:
            self.input.write_text("".join(line + "\n" for line in lines))
        words = ["-i", self.input, "-o", self.output, "--model", model, *flags.split()]
        return CliRunner().invoke(app, ["run-batch", *map(str, words)])

    @property
    def results(self):
        return [*map(json.loads, self.output.read_bytes().splitlines())]

    @property
    def replies(self):
        good = [result for result in self.results if not result["error"]]
        choices = [(r["custom_id"], r["response"]["body"]["choices"][0]) for r in good]
        assert len(dict(choices)) == len(choices)
        return {id: choice["message"]["content"] for id, choice in choices}

    @property
    def errors(self):
        return {r["error"]["line"]: r["error"]["message"] for r in self.results if r["error"]}


@pytest.fixture
def batch(tmp_path, monkeypatch):
    batch = Batch(tmp_path)
    monkeypatch.setattr(Frontend, "start", batch.start)
    return batch


def test_each_protocol_gets_its_own_reply_in_openais_envelope(batch):
    done = batch.run(request("chat"), request(7, url="/v1/messages", max_tokens=9))
    chat, message = sorted(batch.results, key=lambda result: result["custom_id"] == 7)
    assert (done.exit_code, [*chat]) == (0, ["id", "custom_id", "response", "error"])
    assert (chat["response"]["status_code"], chat["error"]) == (200, None)
    assert chat["response"]["body"]["id"] == "chatcmpl-" + chat["response"]["request_id"]
    assert message["response"]["body"]["content"] == [{"type": "text", "text": "Hi"}]


def test_a_bad_line_fails_alone_and_by_number(batch, monkeypatch):
    monkeypatch.setattr(rows, "MAX_LINE_BYTES", 9000)
    bad = {
        '{"custom_id": "cut", "bo': "must be a JSON object",
        request(None): "needs a custom_id",
        request("a", "again"): "Line 1 has the same custom_id",
        request("b", url="/v1/audio"): "url must be one of",
        request("c").replace("POST", "GET"): "method",
        request("d", stream=True): "cannot stream",
        request("e", temperature=-1): "temperature",
        request("f", model="other"): "not served here",
        request("g", "x" * 5000): "context",
        request("h", "x" * 30000): "is over",
    }
    done = batch.run(request("a", "one"), *bad, request("z", "two"))
    assert (done.exit_code, batch.replies) == (0, {"a": "one", "z": "two"})
    assert "2 succeeded and 10 failed" in done.stderr and sorted(batch.errors) == [*range(2, 12)]
    assert all(said in batch.errors[line] for line, said in enumerate(bad.values(), 2))


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\n \n\ufeff"])
def test_files_as_editors_save_them(batch, ending):
    lines = [request("a", "one"), request("b", "X").replace("X", "é\u2028")]
    batch.input.write_bytes(ending.join(lines).encode("utf-8-sig"))
    assert (batch.run().exit_code, batch.errors) == (0, {})
    assert batch.replies == {"a": "one", "b": "é\u2028"}


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (request("a").encode("utf-16"), "UTF-16"),
        (f"[{request('a')}]".encode(), "JSON Lines"),
        (json.dumps(json.loads(request("a")), indent=2).encode(), "JSON Lines"),
        (b"\n", "no requests"),
    ],
)
def test_a_file_that_is_wrong_as_a_whole_is_refused_before_anything_starts(batch, data, said):
    batch.input.write_bytes(data)
    assert said in str(batch.run().exception) and not batch.output.exists()


@pytest.mark.parametrize("kept", [0, 1, 20, 200, -2, -1])
def test_a_run_resumes_from_any_point_in_a_line(batch, kept):
    batch.run(*(request(f"r{i}", f"text {i}") for i in range(4)))
    whole, lines = batch.replies, batch.output.read_bytes().splitlines(keepends=True)
    batch.output.write_bytes(lines[0] + lines[1][:kept])
    assert batch.run().exit_code == 0
    assert batch.replies == whole and batch.output.read_bytes().startswith(lines[0])
    assert len(batch.engine.requests) == (2 if kept == -1 else 3)


def test_a_second_run_tries_only_the_failures_again(batch):
    batch.run(request("a"), request("b", top_p=7), "nonsense")
    batch.run(request("a"), request("b", "mended"), "nonsense")
    assert (batch.replies, [*batch.errors]) == ({"a": "Hi", "b": "mended"}, [3])
    assert (len(batch.results), len(batch.engine.requests)) == (3, 1)


def test_an_old_result_never_passes_for_another_requests(batch):
    batch.run(request("a"))
    before = batch.output.read_bytes()
    for done in batch.run(model="other"), batch.run(request("a", "changed")):
        assert "another request or model" in str(done.exception)
    assert batch.output.read_bytes() == before


def test_a_run_does_not_resume_on_a_model_whose_files_were_replaced(batch):
    batch.run(request("a", "one"))
    batch.files_digest = "second"
    done = batch.run(request("a", "one"), request("b", "two"))
    assert "other flags or files" in str(done.exception) + done.stderr
    assert batch.replies == {"a": "one"}


def test_a_run_resumes_with_other_limits_but_not_with_flags_that_change_replies(batch):
    batch.run(request("a"), flags="--quantization int8")
    for flags in "", "--quantization int4", "--quantization int8 --seed 1":
        assert "with other flags" in str(batch.run(flags=flags).exception)
    batch.run(request("a"), request("b"), flags="--quantization int8 --kv-cache-memory 1GiB")
    assert (batch.replies, len(batch.engine.requests)) == ({"a": "Hi", "b": "Hi"}, 1)


@pytest.mark.parametrize("content", ["my notes", "my notes\n", request("a") + "\n"])
def test_a_file_of_something_else_is_left_alone(batch, content):
    batch.output.write_text(content)
    assert "not a batch result" in str(batch.run(request("a")).exception)
    assert batch.output.read_text() == content


def test_a_huge_file_of_something_else_is_refused_without_being_loaded(tmp_path):
    (output := tmp_path / "model.gguf").write_bytes(b"GGUF")
    os.truncate(output, 1 << 26)
    tracemalloc.start()
    try:
        with pytest.raises(SettingsError, match="not a batch result"):
            ResultFile(output, EngineSettings(model="any"))
        assert tracemalloc.get_traced_memory()[1] < 1 << 22
    finally:
        tracemalloc.stop()


def test_a_long_result_is_kept(batch, monkeypatch):
    monkeypatch.setattr("headrace.server.batch.results._PEEK_BYTES", 8)
    batch.run(request("a", "one"))
    assert "1 were done before" in batch.run(request("a", "one"), request("b", "two")).stderr
    assert batch.replies == {"a": "one", "b": "two"}


def test_two_runs_cannot_write_one_file(batch):
    with batch.output.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "Another run" in str(batch.run(request("a")).exception)


def test_a_dead_engine_stops_the_run_and_fails_no_row(batch):
    batch.script = lambda _: batch.engine.fail("It died.") or "Some words"
    done = batch.run(*(request(i) for i in range(20)))
    assert "It died" in str(done.exception) and not batch.errors


def test_results_are_saved_and_a_failure_ends_the_run_while_a_pipe_is_idle(batch):
    os.mkfifo(batch.input)
    with ThreadPoolExecutor() as threads:
        running = threads.submit(batch.run)
        with batch.input.open("w", buffering=1) as pipe:
            print(request("a", "one"), file=pipe)
            wait_until(lambda: batch.output.exists() and batch.output.read_text().endswith("\n"))
            batch.engine.script = lambda _: batch.engine.fail("It died.") or "Some words"
            print(request("b"), file=pipe)
            assert "It died" in str(running.result(30).exception)
    assert batch.replies == {"a": "one"}


def test_a_line_may_be_as_large_as_a_request_with_images(batch):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * (17 << 20)}}
    batch.run(request("a", [image]), request("b", "x" * (17 << 20)))
    assert "MiB" not in batch.errors[1] and "images aside, is over 16 MiB" in batch.errors[2]


def test_only_a_window_of_rows_is_in_flight(batch):
    in_flight = []
    batch.script = lambda _: in_flight.append(batch.engine.stats().waiting) or "Some words"
    batch.run(*(request(i) for i in range(40)))
    assert len(batch.replies) == 40 and max(in_flight) <= 2


def test_a_killed_and_resumed_batch_of_seeded_rows_equals_an_unbroken_one(tmp_path, tiny_llama):
    def row(i):
        body = {"prompt": [5, 6, 7 + i], "seed": i, "max_tokens": 60, "ignore_eos": True}
        return json.dumps({"custom_id": f"r{i}", "url": "/v1/completions", "body": body}) + "\n"

    def arguments(output, slots):
        flags = ["-i", source, "-o", output, "--model", tiny_llama, "--max-num-seqs", slots]
        return ["run-batch", "--skip-tokenizer-init", *map(str, flags)]

    def replies(output):
        results = [*map(json.loads, output.read_text().splitlines())]
        return sorted((r["custom_id"], r["response"]["body"]["choices"]) for r in results)

    source, unbroken, resumed = (tmp_path / name for name in ("in", "unbroken", "resumed"))
    source.write_text("".join(map(row, range(200))))
    with subprocess.Popen([sys.executable, "-m", "headrace", *arguments(resumed, 1)]) as process:
        wait_until(lambda: resumed.exists() and resumed.read_bytes().count(b"\n") >= 3, 240)
        process.send_signal(signal.SIGKILL)
    assert resumed.read_bytes().count(b"\n") < 200
    resumed.write_bytes(resumed.read_bytes()[:-30])
    for output in resumed, unbroken:
        assert CliRunner().invoke(app, arguments(output, 64)).exit_code == 0
    assert replies(resumed) == replies(unbroken)
    assert len({tuple(choices[0]["token_ids"]) for _, choices in replies(unbroken)}) == 200


def test_a_refused_row_fails_alone_on_every_route(batch):
    done = batch.run(*(request(url, url=url, model="other") for url in URLS), request("a", "one"))
    assert (done.exit_code, batch.replies) == (0, {"a": "one"})
    assert sorted(batch.errors) == [*range(1, len(URLS) + 1)]


def test_a_row_that_the_engine_cannot_run_fails_alone(batch):
    batch.script = lambda r: "Yes" if r.seed != 13 else {}["Not finite."]
    batch.run(request("a", seed=13), request("b", seed=1))
    assert (batch.replies, [*batch.errors]) == ({"b": "Yes"}, [1])


def test_a_pipe_loses_no_row_between_its_reading_threads(batch, monkeypatch):
    monkeypatch.setattr("headrace.server.batch.rows._READ_AHEAD_BYTES", 5000)
    os.mkfifo(batch.input)
    with ThreadPoolExecutor() as threads:
        running = threads.submit(batch.run)
        batch.input.write_text("\n".join(request(i, f"row {i}") for i in range(20)))
        assert running.result(30).exit_code == 0
    assert batch.replies == {i: f"row {i}" for i in range(20)}
