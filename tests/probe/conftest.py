import llama_server
import pytest


@pytest.fixture(scope="session")
def ggufs(tmp_path_factory):
    return tmp_path_factory.mktemp("gguf")


@pytest.fixture(scope="session")
def llama(smollm2, ggufs):
    """The URL of a real server of SmolLM2 in bf16."""
    with llama_server.serving(llama_server.convert(smollm2, ggufs), "--ctx-size", 2048) as url:
        yield url


@pytest.fixture
def probe(gate, smollm2, ggufs):
    """A short probe, which computes directions only if it is given `--world`."""

    def probe(url, *flags, **env):
        quick = [] if "--world" in flags else ["--no-directions"]
        words = ["probe", url, "--model", smollm2, "--tokens", 1000, "--seed", 1, *quick, *flags]
        return gate.judged(*words, env={"XDG_CACHE_HOME": str(ggufs), **env})

    return probe
