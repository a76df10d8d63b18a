//! Tests of `diff` on a synthetic model, in which each of 12 columns adds a seeded row to each
//! result.

use std::ops::Range;

use proptest::prelude::*;
use tpgate_base::ids::{Op, Rank, TokenId};
use tpgate_evidence::{trace::Row, trace_journal::TraceJournal};
use tpgate_numerics::{precision::Numerics, seeded::SplitMix64};

use super::*;
use crate::verdict::Outcome;

const TOKENS: usize = 40;
const COLUMNS: usize = 12;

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
    let journal = |rank: Rank| {
        let mut sequence = Sequence {
            name: "case".to_owned(),
            numerics: Some(Numerics { precision, exact: false }),
            tokens: (0..TOKENS as u32).map(TokenId).collect(),
            prompt_len: 30,
            ..Sequence::default()
        };
        let edge = |rank: usize| rank * COLUMNS / world;
        for layer in 0..12 {
            let traced = sequence.sites.entry(Site::at(layer, Op::Mlp)).or_default();
            traced.columns = if world == 1 {
                (0..=COLUMNS).collect()
            } else {
                vec![edge(rank.0), edge(rank.0 + 1)]
            };
            for token in 0..TOKENS {
                traced.result.insert(token, row(layer, token, 0..COLUMNS));
                let piece = |edges: &[usize]| row(layer, token, edges[0]..edges[1]).total();
                traced.pieces.insert(token, traced.columns.windows(2).map(piece).collect());
            }
        }
        let mut journal = TraceJournal::default();
        journal.sequences.push(sequence);
        (rank, journal)
    };
    Run {
        label: format!("tp{world}"),
        world,
        journals: Rank::all(world).map(journal).collect(),
        ..Run::default()
    }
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
    let verdict = compare([a, b], None, None).unwrap();
    assert_eq!(verdict.verdict == Outcome::Pass, verdict.findings.is_empty());
    let found = verdict.findings.first()?;
    Some((
        found.check,
        found.ranks.iter().map(|rank| rank.0).collect(),
        found.layer.map(|layer| layer.0),
        found.token_index,
    ))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, ..tpgate_testing::seeded() })]
    #[test]
    fn a_wrong_column_is_blamed_on_its_rank_at_any_world_size(
        world in 2..7usize, at in (0..12usize, 0..COLUMNS), from in 0..30usize,
        by in prop::sample::select(&[0.0, 1.05, -1.0, f32::NAN, f32::INFINITY][..]),
    ) {
        let faulty = run(world, Precision::Fp32, |layer, token, column| {
            if (layer, column) == at && token >= from { by } else { 1.0 }
        });
        let owner = (0..world).rfind(|rank| rank * COLUMNS / world <= at.1).unwrap();
        let expected = Some((Check::Parity, vec![owner], Some(at.0), Some(from)));
        prop_assert_eq!(cause(&clean(1), &clean(world)), None);
        prop_assert_eq!(&cause(&clean(1), &faulty), &expected);
        prop_assert_eq!(&cause(&faulty, &clean(1)), &expected);
    }
}

#[test]
fn shardings_with_few_common_edges_blame_every_rank_that_might_be_it() {
    let faulty = run(4, Precision::Fp32, |_, _, column| if column == 11 { 1.1 } else { 1.0 });
    assert_eq!(cause(&clean(2), &faulty).unwrap().1, [2, 3]);
    assert_eq!(cause(&clean(3), &faulty), Some((Check::Parity, vec![], Some(0), Some(0))));
}

#[test]
fn a_steady_factor_within_the_noise_of_bf16_is_seen() {
    let faulty = run(
        12,
        Precision::Bf16,
        |layer, _, column| if (layer, column) == (3, 7) { 1.03 } else { 1.0 },
    );
    assert_eq!(cause(&clean(1), &faulty), Some((Check::Parity, vec![7], Some(3), Some(0))));
}

#[test]
fn an_error_that_doubles_at_each_layer_is_not_taken_for_noise() {
    let creeping = run(2, Precision::Fp32, |layer, token, _| {
        1.0 + [2e-5, -2e-5][token % 2] * 2f32.powi(layer as i32)
    });
    assert_eq!(cause(&clean(1), &creeping), Some((Check::Parity, vec![], Some(6), Some(0))));
}

#[test]
fn one_lost_row_is_seen_in_bf16() {
    let faulty = run(2, Precision::Bf16, |layer, token, _| f32::from((layer, token) != (9, 33)));
    let (_, _, layer, token) = cause(&clean(1), &faulty).unwrap();
    assert_eq!((layer, token), (Some(9), Some(33)));
}

#[test]
fn two_runs_that_are_both_not_finite_do_not_agree() {
    let broken = run(1, Precision::Fp32, |layer, _, _| if layer == 2 { f32::NAN } else { 1.0 });
    assert_eq!(cause(&broken, &broken).unwrap().2, Some(2));
}

#[test]
fn a_rank_with_its_own_result_is_blamed_for_the_all_reduce() {
    let split = edited(clean(3), |rank, sequence| {
        let rows = &mut sequence.sites.get_mut(&Site::at(4, Op::Mlp)).unwrap().result;
        rows.get_mut(&6).unwrap().0[0] += if rank == 0 { 0.01 } else { 0.0 };
    });
    assert_eq!(cause(&clean(1), &split), Some((Check::Collective, vec![0], Some(4), Some(6))));
}

#[test]
fn a_missing_layer_fails_and_no_trace_at_all_is_refused() {
    let short = edited(clean(2), |_, sequence| drop(sequence.sites.pop_last()));
    assert_eq!(cause(&clean(1), &short).unwrap().2, Some(11));
    let bare = edited(clean(2), |_, sequence| sequence.sites.clear());
    assert!(compare([&clean(1), &bare], None, None).is_err());
}

#[test]
fn another_token_fails_unless_both_runs_took_the_largest_of_equal_logits() {
    let tie = |sequence: &mut Sequence| {
        sequence.greedy.insert(35);
        sequence.sites.entry(Site::LOGITS).or_default().result.insert(34, Row([1.0; 17]));
    };
    let other = |at: usize| edited(clean(2), |_, sequence| sequence.tokens[at] = TokenId(99));
    assert_eq!(cause(&clean(1), &other(7)), Some((Check::Prompt, vec![], None, Some(7))));
    assert_eq!(cause(&clean(1), &other(35)), Some((Check::Output, vec![], None, Some(35))));
    assert_eq!(
        cause(
            &edited(clean(1), |_, sequence| tie(sequence)),
            &edited(other(35), |_, sequence| tie(sequence))
        ),
        None
    );
}

#[test]
fn a_case_that_only_one_run_has_is_no_pass() {
    let mut more = clean(1);
    let extra = Sequence { name: "extra".to_owned(), ..Sequence::default() };
    more.journals.values_mut().for_each(|journal| journal.sequences.push(extra.clone()));
    assert_eq!(cause(&clean(1), &more).unwrap().0, Check::RollCall);
    assert_eq!(compare([&clean(1), &more], Some("case"), None).unwrap().verdict, Outcome::Pass);
}
