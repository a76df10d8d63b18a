//! Renders a verdict for the terminal, and as JUnit XML, Markdown and HTML. The reports know
//! nothing about models.

mod fleet_map;
mod html;
mod junit;
pub mod markdown;
mod next_steps;
mod plots;
mod reproduce;
pub mod terminal;
mod trends;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use anyhow::Result;
use minijinja::{AutoEscape, Environment, value::Serde};
use tpgate_base::{files, ids::Rank, text::printable};
use tpgate_evidence::{Evidence, folder::Header};

use crate::verdict::{self, CaseVerdict, Outcome, RankInfo, Verdict};

/// Judges a run, and then adds what the judge must not see: the command line, the injected fault
/// and the findings of the controls.
pub fn verdict(folder: &Path, header: &Header, evidence: &Evidence) -> Verdict {
    let mut verdict = crate::judge(evidence).with_findings(&header.controls);
    verdict.reproduce = reproduce::command(&verdict, folder, header, evidence);
    verdict.injected.clone_from(&header.injected);
    verdict
}

/// Fills a template. Every value is escaped, so users' text stays text in HTML and in XML.
fn render_template(template: &str, values: &impl serde::Serialize) -> String {
    let mut env = Environment::new();
    env.set_auto_escape_callback(|_| AutoEscape::Html);
    // The templates are fixed and the tests render them, so no verdict can make this fail.
    env.render_str(template, Serde(values)).expect("a fixed template")
}

/// Writes the reports and then, last, `verdict.json`.
pub fn publish(folder: &Path, verdict: &Verdict) -> Result<()> {
    let write = if verdict.is_private { files::write_private } else { files::write_atomic };
    for (name, text) in [
        ("junit.xml", junit::render(verdict)),
        ("summary.md", markdown::render(verdict)),
        ("report.html", html::render(verdict)),
        (verdict::FILE, serde_json::to_string_pretty(verdict)? + "\n"),
    ] {
        write(&folder.join(name), text.as_bytes())?;
    }
    Ok(())
}

/// The cases that failed, then those that did not run, and then those that passed.
fn failed_first(verdict: &Verdict) -> Vec<&CaseVerdict> {
    let mut cases = Vec::from_iter(&verdict.cases);
    cases.sort_by_key(|case| (case.verdict != Outcome::Fail, case.verdict == Outcome::Pass));
    cases
}

/// Each reason why some checks did not run, with the names of the cases that it applies to.
fn not_checked(cases: &[CaseVerdict]) -> Vec<(String, Vec<&str>)> {
    let (mut groups, mut known) = (Vec::<(String, Vec<&str>)>::new(), BTreeMap::new());
    for case in cases {
        for alike in case.checks_not_run.chunk_by(|a, b| a.why == b.why) {
            let checks = Vec::from_iter(alike.iter().map(|it| it.check.to_string())).join(", ");
            let what = format!("{checks} ({})", printable(&alike[0].why));
            let at = *known.entry(what.clone()).or_insert(groups.len());
            groups.extend((at == groups.len()).then_some((what, Vec::new())));
            groups[at].1.push(&case.name);
        }
    }
    groups
}

/// Each value of a fact, with the ranks that have it. The values of blamed ranks come first.
type Values = Vec<(String, Vec<Rank>)>;

/// The facts on which ranks differ, such as the host, the device or a library's version.
pub fn rank_differences(verdict: &Verdict) -> Vec<(String, Values)> {
    let is_blamed = |rank: &Rank| verdict.blamed_ranks.binary_search(rank).is_ok();
    let mut differences = Vec::new();
    let mut compare = |fact: &str, value: &dyn Fn(&RankInfo) -> String| {
        let mut groups = BTreeMap::<String, Vec<Rank>>::new();
        for info in &verdict.ranks {
            groups.entry(value(info)).or_default().push(info.rank);
        }
        let mut values: Values = groups.into_iter().collect();
        values.sort_by_cached_key(|(_, on)| (!on.iter().any(is_blamed), on.len(), on[0]));
        differences.extend((values.len() > 1).then(|| (fact.to_owned(), values)));
    };
    compare("host", &|info| info.host.clone());
    compare("device", &|info| info.device.to_string());
    for fact in BTreeSet::from_iter(verdict.ranks.iter().flat_map(|info| info.facts.keys())) {
        compare(fact, &|info| info.facts.get(fact).map_or("(unset)", |value| value).to_owned());
    }
    differences
}
