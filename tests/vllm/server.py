"""Runs `vllm serve` on a loopback port, and sends it requests."""

import json
import os
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from types import SimpleNamespace

from engine import ENGINE, in_environment
from gate import SMOLLM2, TPGATE, Done

WITH_FAULTS = (
    f"VLLM_SERVER_DEV_MODE=1 vllm serve {SMOLLM2} --worker-extension-cls worker_faults.Faults"
    " --trust-request-chat-template"
)


class Server:
    def __init__(self, process, port):
        self.process, self.port, self.url = process, port, f"http://127.0.0.1:{port}"

    def is_up(self):
        with suppress(OSError), closing(HTTPConnection("127.0.0.1", self.port, 5)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        return False

    def post(self, request):
        """Sends a request, and returns the connection without waiting for the answer."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=3000)
        body = json.dumps({**request, "return_token_ids": True})
        connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        return closing(connection)

    def complete(self, request):
        with self.post(request) as connection:
            reply = json.load(connection.getresponse())
        assert "choices" in reply, reply
        return [
            {"prompt": it["prompt_token_ids"], "tokens": it["token_ids"]} for it in reply["choices"]
        ]

    def send(self, requests):
        with ThreadPoolExecutor(12) as pool:
            return [answer for answers in pool.map(self.complete, requests) for answer in answers]

    def inject(self, *fault):
        """The server must have been started with `WITH_FAULTS`."""
        body = json.dumps({"method": "inject_json", "args": [json.dumps(fault)]})
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=300)) as connection:
            connection.request("POST", "/collective_rpc", body)
            reply = connection.getresponse()
            assert reply.status == 200, reply.read()

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        self.process.wait(120)


@contextmanager
def serving(home, runner, *lines, settings=None, **env):
    """Each line is a shell command, to which the flags for a CPU are added. The first starts the
    server, and any others its further nodes. `settings` replace some of `ENGINE`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["--host=127.0.0.1", f"--port={port}", "--enable-prefix-caching"]
    for key in ("max_model_len", "max_num_batched_tokens", "block_size", "compilation_config"):
        flags.append(f"--{key.replace('_', '-')}={json.dumps((ENGINE | (settings or {}))[key])}")
    home.mkdir(parents=True, exist_ok=True)
    log = home / "engine.log"
    processes = []
    try:
        for line in lines:
            how = in_environment(
                ["bash", "-c", f'exec env {line} "$@"', "-", *flags], runner, **env
            )
            with log.open("a") as file:
                output = {"stdout": file, "stderr": file}
                processes.append(subprocess.Popen(**how, **output, cwd=home, process_group=0))
        server, deadline = Server(processes[0], port), time.monotonic() + 600
        while not server.is_up():
            is_alive = all(process.poll() is None for process in processes)
            assert is_alive and time.monotonic() < deadline, log.read_text()[-6000:]
            time.sleep(0.5)
        yield server
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@contextmanager
def following(gate, *arguments):
    """Runs `tpgate audit --follow`. Its `stop` gives the result, as `gate.judged` would."""
    out, log = gate.fresh(), gate.home / "follow.log"
    with log.open("w") as file:
        words = [TPGATE, "audit", *arguments, "--follow", "--out", out]
        process = subprocess.Popen(words, cwd=gate.home, stdout=file, stderr=file)

    def wait_for(text):
        deadline = time.monotonic() + 300
        while text not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)

    def stop():
        process.terminate()
        return Done(process.wait(1200), log.read_text(), "", out)

    try:
        wait_for("following")
        yield SimpleNamespace(wait_for=wait_for, stop=stop)
    finally:
        process.kill()
        process.wait()
