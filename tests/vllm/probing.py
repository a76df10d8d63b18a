"""The parts of `scripts/audit-matrix` in which `tpgate probe` judges vLLM and llama-server."""

import math
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import compiled
import llama_server
import usual_tests
from gate import ROOT, SMOLLM2, TPGATE, Gate
from huggingface_hub import hf_hub_download
from proxy import proxy
from rows import row
from server import WITH_FAULTS, serving

CHUNK = 512
SIZES = {"max_model_len": 8192, "max_num_batched_tokens": CHUNK}
# Every third layer, with the two kinds of block and the three ranks in turn.
SITES = [(3 * at + 1, ["attention", "mlp"][at % 2], at % 3) for at in range(10)]
# Each has the arguments of `Faults.inject`, the check that must fail, and a pattern of its finding.
FAULTS = {
    "a replayed third chunk": (
        ["replayed_chunk", None, 0, CHUNK],
        "parity",
        "from token 102[4-6] on",
    ),
    "10% on an MLP in decode": (
        ["in_decode", None, [14, "mlp"], 0.1],
        "parity",
        "14 mlp, in decode",
    ),
    "a cached block's values lost": (
        ["corrupt_hit", None, list(range(30)), -1],
        "parity",
        "after a cache hit",
    ),
    "a rope base ten times too small": (["rope_base", None, 0, -0.9], "parity", "a base of 10000"),
    "a doubled temperature": (["sampler_temperature", None, 0, 2], "output", ""),
}


def probe(gate, url, *flags, model=None):
    """The result also has the seconds that tpgate took after the last answer."""
    answered, folder = [], gate.fresh()

    def timed(call):
        reply = call.forward()
        answered.append(time.monotonic())
        return reply

    cache = {"XDG_CACHE_HOME": str(ROOT / "target/probe")}
    with proxy(url, timed) as front:
        words = [TPGATE, "probe", front, "--model", model or checkpoint(), *flags, "--out", folder]
        done = gate.command(words, folder=folder, env=cache, timeout=3000)
    done.seconds = f"{time.monotonic() - max(answered):.0f} s"
    return done


def checkpoint():
    return Path(hf_hub_download(SMOLLM2, "config.json")).parent


@contextmanager
def vllm(gate, ranks, is_compiled=False, **sizes):
    line = f"{WITH_FAULTS} --tensor-parallel-size {ranks} --enable-prompt-tokens-details"
    env = compiled.compiling() if is_compiled else {}
    env |= {"THREADS_PER_RANK": "2"} if ranks == 1 else {}
    line += "" if is_compiled else " --enforce-eager"
    with serving(gate.home, "V1", line, settings=SIZES | sizes, **env) as server:
        yield server


def worst(done):
    rows = [site["ranks"] for case in done.verdict["cases"] for site in case["error_over_bound"]]
    return f"errors up to {max(max(it) for it in rows):.2f} of their bounds"


def report_clean(done, *what):
    caught = re.search(r"caught about (.*)", done.exits(0).stdout)
    row(*what, worst(done), done.seconds, caught and caught[1])


def clean(gate, _tokenizer, setting, count):
    """One run for every 16 requests of `--requests`. The first is alone, and the others go three at
    a time, so that each has the others for its load."""
    ranks, is_compiled = setting
    first = 1000 * ranks + 100 * is_compiled
    with vllm(gate, ranks, is_compiled) as server, ThreadPoolExecutor(3) as pool:

        def run(seed):
            own = Gate(gate.home / str(seed))
            own.home.mkdir()
            done = probe(own, server.url, "--world", ranks, "--seed", seed, "--timeout", 900)
            report_clean(done, f"seed {seed}", "alone" if seed == first else "under load")

        run(first)
        list(pool.map(run, range(first + 1, first + math.ceil(count / 16))))


def templates(gate, tokenizer, server):
    """The server renders another template, which has four tokens more or fewer."""
    right = tokenizer.chat_template
    dropping = right.replace("<|im_start|>assistant\n", "")
    for name, template, by in [("adds", right + "Well, well,", 4), ("drops", dropping, -4)]:

        def other(call, template=template):
            if "messages" in call.body:
                call.body["chat_template"] = template

        with proxy(server.url, other) as url:
            done = probe(gate, url, "--tokens", 1000, "--no-directions").blames("prompt", [])
        own, known = map(int, re.findall(r"(\d+) tokens,", done.cause["message"]))
        assert own - known == by, done.stdout
        row(f"a template that {name} four tokens", done.cause["message"].splitlines()[0])


def faults(gate, tokenizer, _setting, _count):
    with vllm(gate, 1) as server:
        done = probe(gate, server.url, "--seed", 1)
        report_clean(done, "clean", *usual_tests.compare(done.folder))
        templates(gate, tokenizer, server)
        for name, (fault, check, words) in FAULTS.items():
            server.inject(*fault)
            done = probe(gate, server.url, "--seed", 1).blames(check, [])
            assert re.search(words, done.cause["message"]), done.stdout
            first = done.cause["message"].splitlines()[0]
            row(name, first, done.seconds, *usual_tests.compare(done.folder))


def name_site(gate, server, site, size, *flags):
    """Returns whether the fault was named. It may be missed, but nothing else may be named."""
    layer, op, rank = site
    server.inject("mlp" if op == "mlp" else "o_proj", rank, layer, size)
    done = probe(gate, server.url, "--world", 3, "--seed", layer, *flags)
    cause = done.cause if done.code else {}
    place = [cause.get(it) for it in ("layer", "op", "ranks")]
    assert all(
        it in (None, [], right) for it, right in zip(place, [layer, op, [rank]], strict=True)
    )
    row(size, *site, " ".join(cause.get("message", "passes").splitlines()), done.seconds)
    return done if place == [layer, op, [rank]] else None


def sites(gate, _tokenizer, _setting, _count):
    with vllm(gate, 3) as server:
        named = [done for site in SITES if (done := name_site(gate, server, site, 0.05))]
    row(
        f"5% was named at {len(named)} of {len(SITES)} sites", *usual_tests.compare(named[0].folder)
    )
    assert len(named) >= 9


def one_percent(gate, _tokenizer, _setting, _count):
    """The context is short, so that most of the tokens go to the short prompts."""
    with vllm(gate, 3, max_model_len=1024) as server:
        named = [name_site(gate, server, site, 0.01, "--tokens", 28_000) for site in SITES]
    row(f"1% was named at {sum(map(bool, named))} of {len(SITES)} sites")
    assert sum(map(bool, named)) >= 4


def llama(gate, _tokenizer, _setting, _count):
    for kind in ["bf16", "Q8_0", "Q4_0"]:
        model = llama_server.convert(checkpoint(), gate.home, kind)
        with llama_server.serving(model, "--ctx-size", 8192) as url:
            done = probe(gate, url, "--seed", 1)
        if kind == "bf16":
            report_clean(done, kind)
        else:
            assert f"rounded to {kind}" in done.blames("parity", []).cause["message"], done.stdout
        row(f"llama-server, {kind}", done.seconds, *usual_tests.compare(done.folder))


PARTS = {
    f"probe-{way}-{ranks}": (clean, (ranks, way == "compiled"))
    for way in ("eager", "compiled")
    for ranks in (1, 3)
}
PARTS |= {
    f"probe-{part.__name__.replace('_', '-')}": (part, None)
    for part in (faults, sites, one_percent, llama)
}
