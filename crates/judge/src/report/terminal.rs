//! Renders the terminal report, which gives the cause, the evidence and the next step. It fits on
//! about one screen at any world size.

use std::collections::HashSet;

use tpgate_base::text::{self, printable};
use tpgate_evidence::Finding;

use crate::verdict::{CaseVerdict, Outcome, Verdict};

const MAX_IN_FULL: usize = 6;
const MAX_ENTRIES: usize = 16;
/// With more cases than this, only `MAX_ENTRIES` of them are listed.
const MAX_CASES: usize = 64;
const MAX_COMMAND_BYTES: usize = 1000;
const MAX_FACTS: usize = 6;
const MAX_VALUES: usize = 3;

struct Page {
    lines: Vec<String>,
    colour: bool,
    /// The width of the column of case names.
    width: usize,
}

impl Page {
    fn new(verdict: &Verdict, colour: bool) -> Self {
        let names = verdict.cases.iter().map(|case| printable(&case.name).chars().count());
        Self { lines: Vec::new(), colour, width: names.max().unwrap_or(0).min(32) }
    }

    fn label(&self, outcome: Outcome) -> String {
        let (word, code) = match outcome {
            Outcome::Pass => ("PASS", 32),
            Outcome::Fail => ("FAIL", 31),
            Outcome::NotRun => ("NOT RUN", 33),
        };
        if self.colour { format!("\u{1b}[1;{code}m{word}\u{1b}[0m") } else { word.to_owned() }
    }

    fn entry(&mut self, outcome: Outcome, name: &str, message: &str) {
        let (mut lines, width) = (message.lines().map(printable), self.width);
        let first = lines.next().unwrap_or_default();
        self.lines.push(format!("{} {:width$}  {first}", self.label(outcome), printable(name)));
        lines.for_each(|line| self.detail(&line));
    }

    fn detail(&mut self, line: &str) {
        self.lines.push(format!("{:1$}{line}", "", self.width + 7));
    }

    /// Prints a line for each case that has no finding to speak for it.
    fn cases(&mut self, verdict: &Verdict) {
        let found: HashSet<_> = verdict.findings.iter().filter_map(|it| it.case.as_ref()).collect();
        let listed = verdict.cases.iter();
        let mut listed: Vec<_> = listed
            .filter(|case| case.verdict != Outcome::Fail || !found.contains(&case.name))
            .collect();
        let more = if listed.len() > MAX_CASES { listed.len() - MAX_ENTRIES } else { 0 };
        if more > 0 {
            listed.sort_by_key(|case| case.verdict == Outcome::Pass);
            listed.truncate(MAX_ENTRIES);
        }
        for case in listed {
            let text = match case.verdict {
                Outcome::Pass => summary(case),
                Outcome::NotRun => case.why.clone().unwrap_or_default(),
                Outcome::Fail => "it fails because the whole run did".to_owned(),
            };
            self.entry(case.verdict, &case.name, &text);
        }
        if more > 0 {
            self.detail(&format!("and {more} more cases, in verdict.json"));
        }
    }

    /// Prints each case's first finding in full, and one line for each of its next two. A case that
    /// fails in the same way as an earlier one takes a single line.
    fn findings(&mut self, findings: &[Finding]) {
        let mut causes: Vec<&Finding> = Vec::new();
        let groups = findings.chunk_by(|a, b| a.case.is_some() && a.case == b.case);
        for (index, group) in groups.clone().take(MAX_ENTRIES).enumerate() {
            let (cause, name) = (&group[0], group[0].case.as_deref().unwrap_or("(run)"));
            let key = |finding: &Finding| (finding.check, finding.site(), finding.ranks.clone());
            let is_alike = |known: &&Finding| !known.ranks.is_empty() && key(known) == key(cause);
            self.entry(Outcome::Fail, name, &headline(cause));
            if index < MAX_IN_FULL && !causes.iter().any(is_alike) {
                causes.push(cause);
                cause.message.lines().skip(1).for_each(|line| self.detail(&printable(line)));
                for next in group.iter().skip(1).take(2) {
                    self.detail(&format!("also: {}", printable(&headline(next))));
                }
            }
        }
        if let Some(more @ 1..) = groups.count().checked_sub(MAX_ENTRIES) {
            self.detail(&format!("and {more} more, in verdict.json"));
        }
    }

    /// Lists the checks that did not run. Each reason gets one line, which names the cases that it
    /// applies to.
    fn not_run(&mut self, cases: &[CaseVerdict]) {
        for (what, names) in super::not_checked(cases) {
            let listed = format!(" in {}", text::shorten(&printable(&names.join(", ")), 80));
            let listed = if names.len() == cases.len() { "" } else { &listed };
            self.lines.push(format!("not checked{listed}: {what}"));
        }
    }

    fn rank_differences(&mut self, verdict: &Verdict) {
        for (fact, values) in super::rank_differences(verdict).iter().take(MAX_FACTS) {
            let shown = values.iter().take(MAX_VALUES);
            let mut parts: Vec<String> = shown
                .map(|(value, ranks)| {
                    format!("{} on {}", printable(&text::shorten(value, 60)), text::ranks(ranks))
                })
                .collect();
            parts.extend(
                (values.len() > MAX_VALUES).then(|| format!("{} more", values.len() - MAX_VALUES)),
            );
            self.lines.push(format!("ranks differ in {}: {}", printable(fact), parts.join("; ")));
        }
    }
}

/// A finding's first line, and the check that it comes from.
fn headline(finding: &Finding) -> String {
    format!("{} [{} check]", finding.cause(), finding.check)
}

fn summary(case: &CaseVerdict) -> String {
    let [prompt, new] = case.lengths();
    let mut parts = Vec::from_iter((prompt > 0).then(|| format!("{prompt} + {new} tokens")));
    parts.extend(case.precision.map(|precision| precision.to_string()));
    let caught = case.smallest_fault.map(|factor| {
        if factor == 0.0 {
            return "would have caught one wrong bit in any rank's partial".to_owned();
        }
        format!("would have caught {} on any rank's partial", crate::measured::percent(factor))
    });
    parts.extend(caught.or(case.worst_ratio().map(|ratio| match ratio.0 * 100.0 {
        0.0 => "no difference measured".to_owned(),
        ..1.0 => "errors below 1% of their bounds".to_owned(),
        percent => format!("errors up to {percent:.0}% of their bounds"),
    })));
    if !case.text.is_empty() && !case.builtin_model {
        parts.push(format!("\"{}\"", printable(&text::shorten(&case.text, 40))));
    }
    parts.join(", ")
}

pub fn render(verdict: &Verdict, colour: bool) -> String {
    render_with(verdict, colour, Vec::new())
}

/// Only the cases and the findings, for a part of a run that goes on.
pub fn render_cases(verdict: &Verdict, colour: bool) -> String {
    let mut page = Page::new(verdict, colour);
    page.cases(verdict);
    page.findings(&verdict.findings);
    page.lines.join("\n")
}

/// Like [`render`], but a pass of the built-in suite also says what it proved and what to run next.
pub fn render_with_next_steps(verdict: &Verdict, colour: bool) -> String {
    render_with(verdict, colour, super::next_steps::lines(verdict))
}

/// `extra` goes before the last line, which is the one that scripts look for.
fn render_with(verdict: &Verdict, colour: bool, extra: Vec<String>) -> String {
    let mut page = Page::new(verdict, colour);
    let Verdict { world_size, backend, collective, .. } = verdict;
    let ranks = if *world_size == 1 { "rank" } else { "ranks" };
    let job = format!("{world_size} {ranks}, back end {backend}, all-reduce {collective}");
    let job = if *world_size == 0 && backend.is_empty() { "nothing was recorded" } else { &job };
    let server = verdict.server.as_ref().map(ToString::to_string);
    page.lines.push(format!("tpgate: {}", printable(server.as_deref().unwrap_or(job))));
    page.lines.extend(verdict.injected.iter().map(|spec| format!("injected: {}", printable(spec))));
    page.lines.extend(verdict.notes.iter().map(|note| format!("note: {}", printable(note))));
    page.cases(verdict);
    page.not_run(&verdict.cases);
    page.findings(&verdict.findings);
    if verdict.verdict != Outcome::Pass {
        page.rank_differences(verdict);
    }
    page.lines.extend(verdict.reproduce.iter().map(|command| match command.len() {
        0..=MAX_COMMAND_BYTES => format!("reproduce: {}", printable(command)),
        _ => "the command that reproduces this is long, and is in verdict.json".to_owned(),
    }));
    page.lines.extend(extra);
    let passed = verdict.cases.iter().filter(|case| case.verdict == Outcome::Pass).count();
    let total = verdict.cases.len();
    let mut last = format!("{}: {passed} of {total} cases passed", page.label(verdict.verdict));
    if verdict.verdict != Outcome::Pass && passed > 0 && passed == total {
        last += ", but the run as a whole did not";
    }
    last.extend(verdict.coverage.map(|coverage| format!("; {coverage}")));
    for (what, ranks) in [("blamed", &verdict.blamed_ranks), ("missing", &verdict.missing_ranks)] {
        last.extend((!ranks.is_empty()).then(|| format!("; {what}: {}", text::ranks(ranks))));
    }
    page.lines.push(last);
    page.lines.join("\n")
}
