//! Renders the Markdown summary of a CI job. Text that came from the user is always shown as code,
//! so that it cannot become a link or an HTML tag.

use tpgate_base::text::{self, printable, shorten};
use tpgate_evidence::Finding;

use super::rank_differences;
use crate::verdict::{CaseVerdict, Comparison, Outcome, Verdict, fleet::Suspect};

// These keep the page well under the 1 MiB that GitHub shows of a summary.
const MAX_FINDINGS: usize = 10;
const MAX_ROWS: usize = 200;
const MAX_VALUES: usize = 6;
const MAX_CHARACTERS: usize = 400;
const MAX_LINE: usize = 2000;

/// A code fence that is longer than any run of backticks in `text`, and at least `min_len` long.
fn fence(text: &str, min_len: usize) -> String {
    "`".repeat(text.split(|c| c != '`').map(|run| run.len() + 1).fold(min_len, usize::max))
}

pub fn code(text: &str) -> String {
    let text = printable(&shorten(text, MAX_CHARACTERS));
    match fence(&text, 1) {
        _ if text.is_empty() => text,
        fence if fence.len() == 1 && text.trim() == text => format!("`{text}`"),
        fence => format!("{fence} {text} {fence}"),
    }
}

pub fn block(text: &str) -> String {
    let lines = text.lines().take(40).map(|line| printable(&shorten(line, MAX_LINE)));
    let body = lines.collect::<Vec<_>>().join("\n");
    format!("{0}text\n{body}\n{0}", fence(&body, 3))
}

pub fn table<const N: usize>(titles: [&str; N], rows: Vec<[String; N]>) -> String {
    wide_table(titles.map(String::from).into(), rows.into_iter().map(Vec::from).collect())
}

fn wide_table(titles: Vec<String>, rows: Vec<Vec<String>>) -> String {
    let line = |cells: Vec<String>| {
        format!(
            "| {} |",
            Vec::from_iter(cells.iter().map(|cell| cell.replace('|', "\\|"))).join(" | ")
        )
    };
    let more = more(rows.len(), MAX_ROWS).map(|more| format!("\n{more}"));
    let head = [titles.clone(), vec!["---".to_owned(); titles.len()]];
    let lines = head.into_iter().chain(rows.into_iter().take(MAX_ROWS)).map(line);
    lines.chain(more).collect::<Vec<_>>().join("\n")
}

fn more(count: usize, shown: usize) -> Option<String> {
    (count > shown).then(|| format!("And {} more, in `verdict.json`.", count - shown))
}

fn finding(finding: &Finding) -> String {
    let case = finding.case.as_ref().map(|case| format!(" in {}", code(case)));
    format!("### {}{}\n\n{}", finding.check, case.unwrap_or_default(), block(&finding.message))
}

fn row(case: &CaseVerdict) -> Vec<String> {
    let outcome = match (case.verdict, case.excused) {
        (Outcome::Pass, _) => "pass",
        (Outcome::Fail, _) => "**FAIL**",
        (Outcome::NotRun, true) => "not run, excused",
        (Outcome::NotRun, false) => "**NOT RUN**",
    };
    let unchecked = case
        .checks_not_run
        .iter()
        .map(|skipped| format!("{}: {}", skipped.check, code(&skipped.why)));
    vec![
        code(&case.name),
        outcome.to_owned(),
        format!("{} + {}", case.lengths()[0], case.lengths()[1]),
        format!("{:.0} + {:.0}", case.timing.prefill_ms, case.timing.decode_ms),
        case.worst_ratio().map(|ratio| ratio.to_string()).unwrap_or_default(),
        case.why.as_deref().map_or_else(|| unchecked.collect::<Vec<_>>().join("; "), code),
    ]
}

pub fn render(verdict: &Verdict) -> String {
    let outcome = if verdict.verdict == Outcome::Pass { "PASS" } else { "FAIL" };
    let passed = verdict.cases.iter().filter(|case| case.verdict == Outcome::Pass).count();
    let job = match &verdict.server {
        Some(it) if it.url.is_empty() => "The server was not probed".to_owned(),
        Some(it) => format!(
            "{} serves {}, and offered {}",
            code(&it.url),
            code(&it.model),
            code(&it.offered)
        ),
        None => format!(
            "World size {}, back end {}, all-reduce {}",
            verdict.world_size,
            code(&verdict.backend),
            code(&verdict.collective)
        ),
    };
    let mut parts = vec![
        format!("## tpgate: {outcome}"),
        format!("{passed} of {} cases passed. {job}.", verdict.cases.len()),
    ];
    parts.extend(verdict.coverage.map(|coverage| format!("{coverage}.")));
    parts.extend(verdict.injected.iter().map(|spec| format!("**Injected fault:** {}", code(spec))));
    for (label, ranks) in [("Missing", &verdict.missing_ranks), ("Blamed", &verdict.blamed_ranks)] {
        parts.extend((!ranks.is_empty()).then(|| format!("**{label}:** {}", text::ranks(ranks))));
    }
    parts.extend(verdict.findings.first().map(finding));
    if let Some(command) = &verdict.reproduce {
        // A command that was cut short would do something else.
        let shown = match command.len() {
            0..=MAX_LINE => block(command),
            _ => "The command is long, and is in `verdict.json`.".to_owned(),
        };
        parts.extend(["### Reproduce".to_owned(), shown]);
    }
    if let Some(fleet) = &verdict.fleet {
        let row = |it: &Suspect| {
            [code(&it.host), code(it.device.as_deref().unwrap_or("")), code(&it.why)]
        };
        parts.push(format!(
            "### Fleet\n\n{} hosts are cleared. {}.",
            fleet.cleared.len(),
            fleet.coverage()
        ));
        if !fleet.suspects.is_empty() {
            parts.push(table(
                ["suspect", "device", "why"],
                fleet.suspects.iter().map(row).collect(),
            ));
            parts.push(block(&fleet.drain.join("\n")));
        }
    }
    if let Some(Comparison { names, rows }) = &verdict.comparison {
        let line = |first: &str, rest: &[String]| {
            Vec::from_iter([code(first)].into_iter().chain(rest.iter().map(|it| code(it))))
        };
        let rows = rows.iter().map(|(label, cells)| line(label, cells)).collect();
        parts.extend(["### Side by side".to_owned(), wide_table(line("", names), rows)]);
    }
    if !verdict.cases.is_empty() {
        let titles = [
            "case",
            "verdict",
            "prompt + new tokens",
            "prefill + decode, ms",
            "error over bound",
            "not run",
        ];
        let mut rows = vec![Vec::from(titles.map(String::from))];
        rows.extend(super::failed_first(verdict).into_iter().map(row));
        if !verdict.cases.iter().any(CaseVerdict::is_timed) {
            rows.iter_mut().for_each(|it| drop(it.remove(3)));
        }
        parts.extend(["### Cases".to_owned(), wide_table(rows.remove(0), rows)]);
    }
    parts.extend(verdict.findings.iter().take(MAX_FINDINGS).skip(1).map(finding));
    parts.extend(more(verdict.findings.len(), MAX_FINDINGS));
    let mut differences = Vec::new();
    for (fact, values) in rank_differences(verdict) {
        for (value, ranks) in values.iter().take(MAX_VALUES) {
            differences.push([code(&fact), code(value), text::ranks(ranks)]);
        }
        differences.extend(more(values.len(), MAX_VALUES).map(|it| [code(&fact), it, "".into()]));
    }
    if !differences.is_empty() {
        parts.push("### What differs between ranks".to_owned());
        parts.push(table(["fact", "value", "ranks"], differences));
    }
    if !verdict.notes.is_empty() {
        parts.push(table(["notes"], verdict.notes.iter().map(|note| [code(note)]).collect()));
    }
    parts.join("\n\n") + "\n"
}
