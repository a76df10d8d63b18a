"""Runs llama.cpp's server on a loopback port."""

import shutil
import socket
import subprocess
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection

import to_gguf
from gate import ROOT

INSTALLED = ROOT / "target/llama-cpp/bin"


def program(name):
    return shutil.which(name, path=INSTALLED) or shutil.which(name)


def convert(checkpoint, home, kind="bf16"):
    whole, wanted = home / "bf16.gguf", home / f"{kind}.gguf"
    if not whole.exists():
        to_gguf.convert(checkpoint, whole, with_tokenizer=True)
    if not wanted.exists():
        words = [program("llama-quantize"), whole, wanted, kind]
        subprocess.run(words, check=True, capture_output=True)
    return wanted


def is_up(port):
    with suppress(OSError), closing(HTTPConnection("127.0.0.1", port, 5)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


@contextmanager
def serving(model, *flags):
    """Gives the server's URL."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log = model.with_name(f"llama-{port}.log")
    words = [program("llama-server"), "--model", model, "--alias", "smol", "--port", port, *flags]
    with log.open("w") as file:
        process = subprocess.Popen(list(map(str, words)), stdout=file, stderr=file)
    try:
        deadline = time.monotonic() + 120
        while not is_up(port):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.kill()
        process.wait()
