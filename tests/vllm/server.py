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

from engine import ENGINE, in_environment


class Server:
    def __init__(self, process, port):
        self.process, self.port = process, port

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
            choice = json.load(connection.getresponse())["choices"][0]
        return {"prompt": choice["prompt_token_ids"], "tokens": choice["token_ids"]}

    def send(self, requests):
        with ThreadPoolExecutor(12) as pool:
            return list(pool.map(self.complete, requests))

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        self.process.wait(120)


@contextmanager
def serving(home, runner, line):
    """`line` is a shell command that starts the server, to which the flags for a CPU are added."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["--host=127.0.0.1", f"--port={port}", "--enable-prefix-caching"]
    for key in ("max_model_len", "max_num_batched_tokens", "block_size", "compilation_config"):
        flags.append(f"--{key.replace('_', '-')}={json.dumps(ENGINE[key])}")
    home.mkdir(parents=True, exist_ok=True)
    log = home / "engine.log"
    with log.open("w") as file:
        how = in_environment(["bash", "-c", f'exec env {line} "$@"', "-", *flags], runner)
        process = subprocess.Popen(**how, cwd=home, stdout=file, stderr=file, process_group=0)
    server, deadline = Server(process, port), time.monotonic() + 600
    try:
        while not server.is_up():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-6000:]
            time.sleep(0.5)
        yield server
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
