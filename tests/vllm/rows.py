"""Prints the rows of the tables of `scripts/audit-matrix`."""

import engine


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def report_clean(what, done):
    cases = done.verdict["cases"]
    sites = [site for case in cases for site in case["error_over_bound"]]
    worst = max(ratio for site in sites for ratio in site["ranks"] if ratio is not None)
    tokens = sum(case["prompt_tokens"] + case["new_tokens"] for case in cases)
    row(what, f"{len(cases)} requests", f"{tokens} tokens", "no alarm", f"worst {worst:.2f}")


def check_offline(gate, what, folder):
    done = engine.audit(gate, folder)
    engine.assert_a_case_for_each(done, engine.client_saw(folder)["answers"])
    report_clean(what, done)
    return done
