//! What each report says about a given verdict.

mod html;
mod incidents;
mod junit;
mod markdown;
mod reproduce;
mod terminal;

use std::fs;

use tpgate_base::ids::{Op, Rank, Site, TokenId};
use tpgate_evidence::{Check, DeviceId, Finding, FindingKind, Real, Timing};
use tpgate_judge::{
    report,
    verdict::{CaseVerdict, NotRun, Outcome, RankInfo, RunInfo, SiteErrors, Verdict},
};

fn case(name: &str, verdict: Outcome) -> CaseVerdict {
    CaseVerdict { name: name.into(), verdict, ..CaseVerdict::default() }
}

/// A case that passed, with tokens, text, times and a check that did not run.
fn full_case(name: &str) -> CaseVerdict {
    CaseVerdict {
        prompt_token_ids: vec![TokenId(1); 3],
        token_ids: vec![TokenId(2); 2],
        text: "Paris".into(),
        timing: Timing { prefill_ms: 1000.0, decode_ms: 200.0, checks_ms: 30.0 },
        checks_not_run: vec![skipped(Check::Output, "no golden")],
        error_over_bound: vec![errors(Site::at(0, Op::Mlp), &[Some(0.25)])],
        ..case(name, Outcome::Pass)
    }
}

fn not_run(name: &str, excused: bool) -> CaseVerdict {
    CaseVerdict { why: Some("no model".into()), excused, ..case(name, Outcome::NotRun) }
}

fn skipped(check: Check, why: &str) -> NotRun {
    NotRun { check, why: why.into() }
}

fn errors(site: Site, ratios: &[Option<f32>]) -> SiteErrors {
    SiteErrors { site, ranks: ratios.iter().map(|ratio| ratio.map(Real)).collect() }
}

/// A `parity` finding whose message is `what`, and then a line of evidence.
fn finding(case: Option<&str>, ranks: &[usize], what: &str) -> Finding {
    let (ranks, message) = (ranks.iter().copied().map(Rank), format!("{what}\nevidence of {what}"));
    Finding {
        case: case.map(Into::into),
        ..Finding::new(FindingKind::WrongPartial, ranks, message)
    }
}

/// The verdict of a run whose ranks are on these hosts, which have a letter each.
fn on_hosts(hosts: &str, cases: Vec<CaseVerdict>, findings: Vec<Finding>) -> Verdict {
    let info = |(rank, host): (usize, char)| RankInfo {
        rank: Rank(rank),
        host: host.into(),
        device: DeviceId::Cpu,
        ..RankInfo::default()
    };
    let run = RunInfo {
        world_size: hosts.len(),
        backend: "cpu".into(),
        collective: "mpi".into(),
        ranks: hosts.chars().enumerate().map(info).collect(),
    };
    Verdict::combine(run, cases, findings)
}

fn verdict(cases: Vec<CaseVerdict>, findings: Vec<Finding>) -> Verdict {
    on_hosts("aa", cases, findings)
}

/// One of the files that are written for a verdict.
fn published(verdict: &Verdict, name: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    report::publish(folder.path(), verdict).unwrap();
    fs::read_to_string(folder.path().join(name)).unwrap()
}

/// Asserts that `text` has each of `parts`, in this order.
#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    let mut rest = text;
    for part in parts {
        let Some((_, after)) = rest.split_once(part) else { panic!("no {part:?} in:\n{text}") };
        rest = after;
    }
}

#[track_caller]
fn assert_lacks(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(!text.contains(part), "{part:?} is in:\n{text}");
    }
}

#[test]
fn the_values_of_blamed_ranks_come_first_and_then_the_rarest() {
    let mut verdict = on_hosts("aaabbc", vec![], vec![finding(None, &[4], "wrong")]);
    verdict.ranks[1].facts.insert("driver".into(), "570".into());
    let ranks = |ranks: &[usize]| ranks.iter().copied().map(Rank).collect::<Vec<_>>();
    let value = |value: &str, on: &[usize]| (value.to_owned(), ranks(on));
    let hosts = vec![value("b", &[3, 4]), value("c", &[5]), value("a", &[0, 1, 2])];
    let drivers = vec![value("(unset)", &[0, 2, 3, 4, 5]), value("570", &[1])];
    assert_eq!(
        report::rank_differences(&verdict),
        [("host".to_owned(), hosts), ("driver".to_owned(), drivers)]
    );
}
