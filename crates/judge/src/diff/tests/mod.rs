//! Tests of `diff`. Most use a synthetic model, in which each of 12 columns adds a seeded row to
//! each result.

mod blame;
mod bounds;
mod cases;
mod folders;
mod sites;
mod tokens;

use std::ops::Range;

use tpgate_base::{
    digest::Digest,
    ids::{Layer, Op, Rank, TokenId},
};
use tpgate_evidence::{
    trace::Row,
    trace_journal::{Rows, SiteTrace, TraceJournal},
};
use tpgate_numerics::{precision::Numerics, seeded::SplitMix64};
use tpgate_testing::assert_refused;

use super::*;
use crate::{report::terminal, verdict::Outcome};

const TOKENS: usize = 40;
const COLUMNS: usize = 12;

/// A run of one case, in which each rank has traced what `fill` gives it.
fn traced(world: usize, precision: Precision, fill: impl Fn(usize, &mut Sequence)) -> Run {
    let mut journal = TraceJournal::default();
    journal.digest = Digest(world as u64);
    journal.sequences.push(Sequence {
        name: "case".to_owned(),
        numerics: Some(Numerics { precision, exact: false }),
        tokens: (0..TOKENS as u32).map(TokenId).collect(),
        prompt_len: 30,
        ..Sequence::default()
    });
    let journals = Rank::all(world).map(|rank| (rank, journal.clone())).collect();
    edited(Run { label: format!("tp{world}"), world, journals, ..Run::default() }, fill)
}

/// Builds a run in which `factor(layer, token, column)` scales what a column adds. A single rank
/// records a piece for every column, as the tap does. Several ranks record one piece each, as
/// tpgate does.
fn run(world: usize, precision: Precision, factor: impl Fn(usize, usize, usize) -> f32) -> Run {
    let row = |layer: usize, token: usize, columns: Range<usize>| {
        let mut row = Row([0.0; 17]);
        for column in columns {
            let mut seeded = SplitMix64(((layer * TOKENS + token) * COLUMNS + column) as u64);
            row.0
                .iter_mut()
                .for_each(|lane| *lane += seeded.centred() * factor(layer, token, column));
        }
        row.0[16] = row.0[..16].iter().map(|lane| lane * lane).sum::<f32>().sqrt();
        row
    };
    traced(world, precision, |rank, sequence| {
        let edge = |rank: usize| rank * COLUMNS / world;
        for layer in 0..12 {
            let traced = trace(sequence, Site::at(layer, Op::Mlp));
            traced.columns =
                if world == 1 { (0..=COLUMNS).collect() } else { vec![edge(rank), edge(rank + 1)] };
            for token in 0..TOKENS {
                traced.result.insert(token, row(layer, token, 0..COLUMNS));
                let piece = |edges: &[usize]| row(layer, token, edges[0]..edges[1]).total();
                traced.pieces.insert(token, traced.columns.windows(2).map(piece).collect());
            }
        }
    })
}

fn clean(world: usize) -> Run {
    run(world, Precision::Fp32, |_, _, _| 1.0)
}

fn edited(mut run: Run, edit: impl Fn(usize, &mut Sequence)) -> Run {
    run.journals.iter_mut().for_each(|(rank, journal)| edit(rank.0, &mut journal.sequences[0]));
    run
}

type Cause = (Check, Vec<usize>, Option<usize>, Option<usize>);

/// The check, ranks, layer and token of the first finding.
fn cause(a: &Run, b: &Run) -> Option<Cause> {
    let verdict = verdict(a, b);
    assert_eq!(verdict.verdict == Outcome::Pass, verdict.findings.is_empty());
    let found = verdict.findings.first()?;
    let ranks = found.ranks.iter().map(|rank| rank.0).collect();
    Some((found.check, ranks, found.layer.map(|layer| layer.0), found.token_index))
}

fn compared(a: &Run, b: &Run, only: Option<&str>) -> Result<Verdict> {
    compare([a, b], only, None, UsersText::Shown)
}

fn verdict(a: &Run, b: &Run) -> Verdict {
    compared(a, b, None).unwrap()
}

/// Asserts that the comparison has this outcome, and that its report has all these words.
#[track_caller]
fn assert_reports(a: &Run, b: &Run, outcome: Outcome, words: &[&str]) {
    let verdict = verdict(a, b);
    let report = terminal::render(&verdict, false);
    assert_eq!(verdict.verdict, outcome, "{report}");
    for word in words {
        assert!(report.contains(word), "{word:?} is not in:\n{report}");
    }
}

/// A row of norm 1 whose first lane is `first`. Two such rows differ by as much as those lanes do.
fn row(first: f32) -> Row {
    let mut row = Row([0.0; 17]);
    (row.0[0], row.0[16]) = (first, 1.0);
    row
}

/// A run with the tokens of [`clean`], in which the first MLP gives `row(0.0)` for each token and
/// nothing else is traced.
fn flat_in(world: usize, precision: Precision) -> Run {
    traced(world, precision, |_, it| trace(it, MLP).result = each_token(|_| row(0.0)))
}

fn flat(world: usize) -> Run {
    flat_in(world, Precision::Fp32)
}

const MLP: Site = Site { layer: Some(Layer(0)), op: Op::Mlp };

fn trace(sequence: &mut Sequence, site: Site) -> &mut SiteTrace {
    sequence.sites.entry(site).or_default()
}

fn each_token<T>(value: impl Fn(usize) -> T) -> Rows<T> {
    (0..TOKENS).map(|token| (token, value(token))).collect()
}
