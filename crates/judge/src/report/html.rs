//! Renders the HTML report, a single page that needs no network. Its only script filters a long
//! list of cases.

use std::{
    collections::{BTreeSet, HashMap},
    ops::Range,
};

use serde_json::{Value, json};
use tpgate_base::{
    ids::{Rank, Site},
    text::{self, printable},
};
use tpgate_evidence::{Finding, Real};

use super::rank_differences;
use crate::verdict::{CaseVerdict, Outcome, SiteErrors, Verdict};

const MAX_FINDINGS: usize = 100;
/// Only this many cases get a heat map. Those that failed come first, and then the nearest to it.
const MAX_HEAT_MAPS: usize = 64;
/// With more cases than this, the page has a filter. It shows at most the second number at once.
const FILTERED_CASES: [usize; 2] = [20, 200];
const MAX_TRENDS: usize = 200;
const MAX_NAMES: usize = 3;
const MAX_VALUES: usize = 16;
/// With more ranks than this, the heat map groups them into about this many rows.
const MAX_ROWS: usize = 32;
/// Up to this many suspect ranks get a row of their own, however large the world is.
const MAX_SUSPECTS: usize = 8;

pub fn render(verdict: &Verdict) -> String {
    super::render_template(include_str!("page.html"), &page(verdict))
}

fn page(verdict: &Verdict) -> Value {
    let listed = |ranks: &[Rank]| (!ranks.is_empty()).then(|| text::ranks(ranks));
    let causes = verdict.findings_by_cause();
    let findings = causes.iter().take(MAX_FINDINGS).map(|alike| {
        let (finding, others) = (alike[0], alike[1..].iter().filter_map(|it| it.case.as_deref()));
        let evidence: Vec<String> = finding.message.lines().skip(1).map(printable).collect();
        json!({"check": finding.check, "case": finding.case.as_deref().map(printable),
               "cause": printable(finding.cause()), "evidence": evidence.join("\n"),
               "alike": alike.len() - 1, "others": some_of(&Vec::from_iter(others))})
    });
    let differences = rank_differences(verdict).into_iter().map(|(fact, values)| {
        let shown = values.iter().take(MAX_VALUES);
        let shown: Vec<_> =
            shown.map(|(value, ranks)| [printable(value), text::ranks(ranks)]).collect();
        json!({"fact": printable(&fact), "more": values.len() - shown.len(), "shown": shown})
    });
    let mut cases = super::failed_first(verdict);
    if cases.len() > MAX_HEAT_MAPS {
        let worst = |case: &CaseVerdict| case.worst_ratio().map_or(0, |it| it.0.abs().to_bits());
        let passed = cases.partition_point(|case| case.verdict != Outcome::Pass);
        cases[passed..].sort_by_cached_key(|case| std::cmp::Reverse(worst(case)));
    }
    let is_timed = verdict.trends.iter().flat_map(|it| &it.nights).any(|it| it.milliseconds > 0.0);
    let first_findings =
        verdict.findings.iter().rev().filter_map(|it| Some((it.case.as_deref()?, it)));
    let first_findings = HashMap::<_, _>::from_iter(first_findings);
    let cases = cases.iter().enumerate().map(|(at, shown)| {
        case(verdict, shown, first_findings.get(shown.name.as_str()).copied(), at < MAX_HEAT_MAPS)
    });
    let of_engine = verdict.coverage.is_some() || verdict.server.is_some();
    let facts = verdict.facts().into_iter().filter(|_| of_engine);
    let comparison = verdict.comparison.as_ref().map(|it| {
        let all = |cells: &[String]| Vec::from_iter(cells.iter().map(|it| printable(it)));
        json!({"names": all(&it.names), "rows": Vec::from_iter(it.rows.iter().map(|it| json!([printable(&it.0), all(&it.1)])))})
    });
    json!({
        "verdict": verdict.verdict,
        "world": verdict.world_size,
        "backend": printable(&verdict.backend),
        "collective": printable(&verdict.collective),
        "server": verdict.server.as_ref().map(|it| printable(&it.to_string())),
        "injected": verdict.injected.as_deref().map(printable),
        "reproduce": verdict.reproduce.as_deref().map(printable),
        "coverage": verdict.coverage.map(|coverage| coverage.to_string()),
        "missing": listed(&verdict.missing_ranks),
        "blamed": listed(&verdict.blamed_ranks),
        "findings": findings.collect::<Vec<_>>(),
        "more_findings": causes.len().saturating_sub(MAX_FINDINGS),
        "of_engine": of_engine,
        "facts": Vec::from_iter(facts.map(|(name, value)| [name, value].map(|it| printable(&it)))),
        "not_checked": not_checked(verdict),
        "plots": super::plots::of(verdict),
        "comparison": comparison,
        "most_shown": (verdict.cases.len() > FILTERED_CASES[0]).then_some(FILTERED_CASES[1]),
        "is_timed": is_timed,
        "cases": cases.collect::<Vec<_>>(),
        "fleet": verdict.fleet.as_ref().map(super::fleet_map::section),
        "trends": Vec::from_iter(verdict.trends.iter().take(MAX_TRENDS).map(super::trends::row)),
        "differences": differences.collect::<Vec<_>>(),
        "notes": verdict.notes.iter().map(|note| printable(note)).collect::<Vec<_>>(),
    })
}

fn some_of(names: &[&str]) -> String {
    let shown = names.iter().take(MAX_NAMES).map(|it| printable(&text::shorten(it, 60)));
    Vec::from_iter(shown).join(", ") + if names.len() > MAX_NAMES { " and others" } else { "" }
}

/// What was left unchecked, with the number of cases and the first of them.
fn not_checked(verdict: &Verdict) -> Vec<Value> {
    let mut whole = Vec::from_iter(verdict.cases.iter().filter(|it| it.verdict == Outcome::NotRun));
    whole.sort_by_key(|it| &it.why);
    let whole = whole.chunk_by(|a, b| a.why == b.why).map(|alike| {
        let why = printable(alike[0].why.as_deref().unwrap_or_default());
        (format!("the case as a whole ({why})"), alike.iter().map(|it| it.name.as_str()).collect())
    });
    let all = whole.chain(super::not_checked(&verdict.cases)).take(MAX_FINDINGS);
    all.map(|(what, names)| json!([what, names.len(), some_of(&names)])).collect()
}

/// `cause` is the case's first finding.
fn case(
    verdict: &Verdict,
    case: &CaseVerdict,
    cause: Option<&Finding>,
    with_heat_map: bool,
) -> Value {
    let sites = if with_heat_map { &case.error_over_bound[..] } else { &[] };
    let layers = sites.chunk_by(|a, b| a.site.layer.is_some() && a.site.layer == b.site.layer);
    let layers = layers.map(|layer_sites| {
        let site = layer_sites[0].site;
        let label = site.layer.map_or(site.op.to_string(), |layer| layer.to_string());
        json!({"label": label, "width": layer_sites.len()})
    });
    // In a verdict that covers many runs, each run has ranks of its own.
    let blamed_ranks = match case.run_folder {
        Some(_) => cause.map_or(&[][..], |cause| &cause.ranks),
        None => &verdict.blamed_ranks,
    };
    let ranges = row_ranges(&[blamed_ranks, &verdict.missing_ranks].concat(), sites);
    let is_grouped = ranges.iter().any(|ranks| ranks.len() > 1);
    let rows = ranges.into_iter().map(|ranks_in_row| {
        let ranks: Vec<Rank> = ranks_in_row.clone().map(Rank).collect();
        let blamed = ranks.iter().all(|rank| blamed_ranks.contains(rank));
        let cells: Vec<Value> =
            sites.iter().map(|errors| cell(errors, ranks_in_row.clone())).collect();
        match sites {
            // A probe sees only the logits, in which no rank can be told from another.
            [SiteErrors { site: Site::LOGITS, .. }] => {
                json!({"label": "the server", "blamed": false, "cells": cells})
            }
            _ => json!({"label": text::ranks(&ranks), "blamed": blamed, "cells": cells}),
        }
    });
    let unchecked =
        case.checks_not_run.iter().map(|skipped| json!([skipped.check, printable(&skipped.why)]));
    let times = [case.timing.prefill_ms, case.timing.decode_ms, case.timing.checks_ms];
    json!({
        "name": printable(&case.name),
        "verdict": case.verdict,
        "excused": case.excused,
        "why": case.why.as_deref().map(printable),
        "precision": case.precision,
        "tokens": case.lengths(),
        "ms": case.is_timed().then(|| times.map(|ms| format!("{ms:.0}"))),
        "cause": cause.map(|it| printable(it.cause())),
        "arrived": case.arrived.map(super::plots::clock),
        "text": printable(&text::shorten(&case.text, 4000)),
        "checked": case.checks_run,
        "unchecked": unchecked.collect::<Vec<_>>(),
        "worst": case.worst_ratio().map(|ratio| ratio.to_string()),
        "layers": layers.collect::<Vec<_>>(),
        "rows": rows.filter(|_| !sites.is_empty()).collect::<Vec<_>>(),
        "is_grouped": is_grouped,
        "run": case.run_folder.as_ref().map(|name| [text::word(name), printable(name)]),
        "reproduce": case.reproduce.as_deref().map(printable),
    })
}

/// Divides the ranks into the rows of the heat map. Ranks that are blamed or missing, and then the
/// first to exceed a bound, each get a row of their own.
fn row_ranges(named: &[Rank], sites: &[SiteErrors]) -> Vec<Range<usize>> {
    let world = sites.iter().map(|errors| errors.ranks.len()).max().unwrap_or(0);
    let beyond = sites.iter().flat_map(|errors| errors.ranks.iter().enumerate());
    let beyond = beyond.filter(|(_, ratio)| ratio.is_some_and(|ratio| ratio.exceeds(1.0)));
    let named = named.iter().map(|rank| rank.0);
    let mut seen = BTreeSet::new();
    let suspects = named.chain(beyond.map(|(rank, _)| rank));
    let suspects = suspects.filter(|&rank| rank < world && seen.insert(rank)).take(MAX_SUSPECTS);
    let even = (0..world).step_by(world.div_ceil(MAX_ROWS).max(1)).chain([world]);
    let edges: BTreeSet<usize> = even.chain(suspects.flat_map(|rank| [rank, rank + 1])).collect();
    edges.iter().zip(edges.iter().skip(1)).map(|(&start, &end)| start..end).collect()
}

/// One cell of the heat map, which shows the worst rank of its row. A rank that exceeds the bound
/// is the worst, then one that was not measured, and then the one with the largest error.
fn cell(errors: &SiteErrors, ranks_in_row: Range<usize>) -> Value {
    let ratios = ranks_in_row.map(|rank| (rank, errors.ranks.get(rank).copied().flatten()));
    let severity = |ratio: Option<Real>| match ratio {
        Some(ratio) if ratio.0.is_nan() => f32::INFINITY,
        Some(ratio) => ratio.0.min(f32::MAX),
        None => 1.0,
    };
    let worst = ratios.max_by(|a, b| severity(a.1).total_cmp(&severity(b.1))).unwrap_or_default();
    let (shade, label) = match worst.1 {
        None => ("none", "not measured".to_owned()),
        Some(ratio) => {
            let steps = [(1.0, "over"), (0.5, "s4"), (0.1, "s3"), (0.01, "s2"), (0.001, "s1")];
            let step = steps.into_iter().find(|(floor, _)| ratio.exceeds(*floor));
            (step.map_or("s0", |(_, shade)| shade), format!("{ratio} of the bound"))
        }
    };
    json!([shade, format!("rank {}, {}: {label}", worst.0, errors.site)])
}
