//! Tests of what a view is taken to show, on made-up rows of two ranks.

use tpgate_base::ids::{Layer, Op, TokenId};
use tpgate_numerics::seeded::SplitMix64;

use super::*;
use crate::tests::series;

const WIDTH: usize = 128;
/// Rounding moves a row by about this much, and each partial is a third of the row.
const NOISE: f32 = 0.006;
const BLOCKS: [Site; 2] = [
    Site { layer: Some(Layer(3)), op: Op::Attention },
    Site { layer: Some(Layer(3)), op: Op::Mlp },
];

/// Each rank has half of the columns or, with `has_copies`, all of them.
fn plan(has_copies: bool) -> ViewPlan {
    let columns = |rank: usize| if has_copies { 0..WIDTH } else { rank * 64..rank * 64 + 64 };
    let part = |rank| Part { stage: Stage::Values, ranks: vec![rank], columns: columns(rank) };
    let of_block = |site| {
        [vec![0], vec![1]].map(|ranks| Direction {
            site,
            stage: Stage::Downstream,
            ranks,
            scaled: Scaled::Output,
        })
    };
    ViewPlan {
        site: Site::at(4, Op::Attention),
        blocks: BLOCKS.to_vec(),
        parts: vec![part(0), part(1)],
        directions: BLOCKS.into_iter().flat_map(of_block).collect(),
    }
}

/// Given a position, a rank, that rank's copy of the whole row and the four directions, it adds a
/// fault to the row.
type Fault<'a> = &'a dyn Fn(usize, usize, &mut [f32], &[Vec<f32>]);

fn observe(plan: &ViewPlan, tokens: usize, seed: u64, fault: Fault) -> Observed {
    let (mut random, mut observed) = (SplitMix64(seed), Observed::new(&plan.parts, 0));
    let mut row = |size: f32| Vec::from_iter((0..WIDTH).map(|_| size * random.centred()));
    for position in 0..tokens {
        let (expected, directions) = (row(1.0), [0.3; 4].map(&mut row));
        let rounded = Vec::from_iter(expected.iter().zip(row(NOISE)).map(|(it, by)| it + by));
        let of_part = |(rank, part): (usize, &Part)| {
            let mut own = rounded.clone();
            fault(position, rank, &mut own, &directions);
            own[part.columns.clone()].to_vec()
        };
        let parts = Vec::from_iter(plan.parts.iter().enumerate().map(of_part));
        let rows = [&parts.concat()[..WIDTH], &expected];
        let [parts, directions] =
            [&parts[..], &directions].map(|it| Vec::from_iter(it.iter().map(|it| &it[..])));
        observed.add(&plan.parts, &[], rows, &parts, &directions);
    }
    observed.samples.iter_mut().flatten().for_each(|it| *it = it.with_noise(2.0 * NOISE));
    observed.groups = series(tokens, tokens, |at| at).groups;
    observed
}

/// The site, stage, rank and first token of each breach, in the request with this `number`.
fn breaches(
    plan: ViewPlan,
    (tokens, number): (usize, u64),
    fault: Fault,
    pools: Option<&mut Pools>,
) -> Vec<(Site, Stage, usize, usize)> {
    let (series, observed) =
        (series(tokens, tokens, |at| at), observe(&plan, tokens, number, fault));
    let ids = Vec::from_iter((0..tokens).map(|at| TokenId(1000 * number as u32 + at as u32)));
    let place = |it: Measurement| {
        Some((it.site, it.stage, it.rank.0, it.breach(series.threshold)?.reading.position))
    };
    let (views, plans) = ([(observed.first, observed.tokens.clone())], [plan]);
    let mut measured = series.check_downstream(&plans, &[observed]);
    measured.extend(pools.into_iter().flat_map(|it| it.add(&series, &plans, &views, &ids)));
    measured.into_iter().filter_map(place).collect()
}

fn alone(has_copies: bool, fault: Fault) -> Vec<(Site, Stage, usize, usize)> {
    breaches(plan(has_copies), (256, 1), fault, None)
}

fn add(row: &mut [f32], direction: &[f32], size: f32) {
    row.iter_mut().zip(direction).for_each(|(it, along)| *it += size * along);
}

/// It fits none of the directions.
fn scramble(row: &mut [f32], size: f32) {
    add(row, &Vec::from_iter(row.iter().rev().copied()), size);
}

#[test]
fn a_clean_view_passes_and_says_what_it_would_have_caught_on_each_partial() {
    let (plan, series) = (plan(false), series(256, 256, |at| at));
    let observed = observe(&plan, 256, 1, &|_, _, _, _| {});
    let measured = series.check_downstream(&[plan], &[observed]);
    assert!(measured.iter().all(|it| it.breach(series.threshold).is_none()));
    let smallest = Vec::from_iter(measured.iter().filter_map(|it| it.smallest_fault));
    assert!(smallest.len() == 4 && smallest.iter().all(|it| (0.005..0.007).contains(it)));
}

#[test]
fn a_factor_below_any_tokens_noise_is_named_by_its_block_and_rank() {
    for index in 0..4 {
        let found = alone(false, &|_, _, row, along| add(row, &along[index], 0.01));
        assert_eq!(found, [(BLOCKS[index / 2], Stage::Downstream, index % 2, 0)]);
    }
}

#[test]
fn a_factor_of_one_rounding_counts_on_one_rank_but_is_a_bias_on_all() {
    let on = |ranks: &[usize]| {
        let each = |row: &mut [f32], along: &[Vec<f32>]| {
            ranks.iter().for_each(|it| add(row, &along[*it], 0.004))
        };
        alone(false, &|_, _, row, along| each(row, along))
    };
    assert_eq!(on(&[1]), [(BLOCKS[0], Stage::Downstream, 1, 0)]);
    assert_eq!(on(&[0, 1]), []);
}

#[test]
fn a_partial_that_one_token_lost_is_named_with_that_token() {
    let found = alone(false, &|at, _, row, along| add(row, &along[3], -f32::from(at == 77)));
    assert_eq!(found, [(BLOCKS[1], Stage::Downstream, 1, 77)]);
}

#[test]
fn an_error_that_fits_no_partial_names_a_rank_only_if_the_others_rows_are_right() {
    for size in [0.2, f32::NAN] {
        let from_9 = |at: usize, row: &mut [f32]| scramble(row, if at < 9 { 0.0 } else { size });
        let everywhere = alone(false, &|at, _, row, _| from_9(at, row));
        assert_eq!(everywhere, [(BLOCKS[0], Stage::Unplaced, 0, 9)]);
        let confined = alone(false, &|at, rank, row, _| from_9(at * rank, row));
        assert_eq!(confined, [(plan(false).site, Stage::Values, 1, 9)]);
    }
}

#[test]
fn copies_of_a_head_that_differ_fail_although_each_is_near_enough_to_the_reference() {
    assert_eq!(alone(true, &|_, _, _, _| {}), []);
    let found = alone(true, &|_, rank, row, _| scramble(row, rank as f32 * 1.3 * NOISE));
    assert_eq!(found, [0, 1].map(|rank| (plan(true).site, Stage::CacheCopies, rank, 0)));
}

#[test]
fn short_requests_show_together_what_none_shows_alone_and_later_ones_are_not_blamed() {
    let mut pools = Pools::default();
    let mut request = |number: u64, size: f32| {
        let fault: Fault = &|_, _, row, along| add(row, &along[2], size);
        assert_eq!(breaches(plan(false), (4, number), fault, None), []);
        breaches(plan(false), (4, number), fault, Some(&mut pools))
    };
    assert!((0..300).all(|number| request(number, 0.0).is_empty()));
    let found = (300..364).map(|number| request(number, 0.012)).find(|it| !it.is_empty());
    assert_eq!(found.unwrap(), [(BLOCKS[1], Stage::Pooled, 0, 0)]);
    assert!((400..500).all(|number| request(number, 0.0).is_empty()));
}
