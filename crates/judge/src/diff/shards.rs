//! Aligns two shardings of one site, to find which rank's contribution to the result differs.

use std::{collections::BTreeSet, ops::Range};

use tpgate_base::ids::{Rank, Site};
use tpgate_evidence::trace_journal::Rows;

use super::{noise::TensorDiff, run_case::RunCase};

/// What one range of columns adds to each token's result, and the ranks that hold those columns.
struct Piece {
    columns: Range<usize>,
    owners: Vec<Rank>,
    values: Rows<f32>,
}

/// A range of columns that starts and ends at a piece boundary in both runs.
pub struct Segment {
    pub owners: [BTreeSet<Rank>; 2],
    /// For each token, what the range adds in each run, divided by the norm of the result.
    values: Rows<[f32; 2]>,
}

impl Segment {
    pub fn pairs(&self, positions: &[usize]) -> Vec<[f32; 2]> {
        positions.iter().filter_map(|at| self.values.get(at).copied()).collect()
    }

    /// The root mean square of the difference between the runs. It is infinite if a value is not
    /// finite.
    pub fn error(&self, positions: &[usize]) -> f32 {
        let pairs = self.pairs(positions);
        let squares: f32 = pairs.iter().map(|[a, b]| (a - b).powi(2)).sum();
        if squares.is_nan() { f32::INFINITY } else { (squares / pairs.len().max(1) as f32).sqrt() }
    }
}

/// Returns a run's pieces in column order, or `None` unless they cover the columns exactly once.
///
/// With `prefer_partials`, a rank that recorded its partial counts as a single piece. The partial
/// is what the rank really sent to the all-reduce, whereas the finer pieces are recomputed.
fn pieces(side: &RunCase, site: Site, prefer_partials: bool) -> Option<Vec<Piece>> {
    let mut all = Vec::new();
    for (rank, traced) in side.at(site) {
        let piece = |columns, values| Piece { columns, owners: vec![rank], values };
        if !traced.partial.is_empty() && (prefer_partials || traced.pieces.is_empty()) {
            // Without column ranges, a rank can be compared only with the same rank in a run of the
            // same world size.
            let edges = traced.columns.first().zip(traced.columns.last());
            let columns = edges.map_or(rank.0..rank.0 + 1, |(&first, &last)| first..last);
            let totals = traced.partial.iter().map(|(&at, row)| (at, row.total()));
            all.push(piece(columns, totals.collect()));
            continue;
        }
        for (index, edges) in traced.columns.windows(2).enumerate() {
            if edges[0] < edges[1] {
                let values = traced.pieces.iter().map(|(&at, row)| (at, row[index]));
                all.push(piece(edges[0]..edges[1], values.collect()));
            }
        }
    }
    all.sort_by_key(|piece| piece.columns.start);
    all.dedup_by(|replica, kept| {
        let same = replica.columns == kept.columns;
        kept.owners.extend(replica.owners.iter().filter(|_| same));
        same
    });
    let joined = all.windows(2).all(|pair| pair[0].columns.end == pair[1].columns.start);
    (all.first()?.columns.start == 0 && joined).then_some(all)
}

/// Returns the finest segments that distinguish ranks, or none if the two shardings cannot be
/// aligned.
pub fn segments(sides: &[RunCase; 2], site: Site, diff: &TensorDiff) -> Vec<Segment> {
    let aligned = |prefer_partials| {
        let both =
            [pieces(&sides[0], site, prefer_partials)?, pieces(&sides[1], site, prefer_partials)?];
        align(&both, diff)
    };
    // If both ways give equally many segments, `max_by_key` takes the last, which uses partials.
    [false, true].into_iter().filter_map(aligned).max_by_key(Vec::len).unwrap_or_default()
}

fn align(both: &[Vec<Piece>; 2], diff: &TensorDiff) -> Option<Vec<Segment>> {
    let ends =
        both.each_ref().map(|side| BTreeSet::from_iter(side.iter().map(|piece| piece.columns.end)));
    if ends[0].last() != ends[1].last() {
        return None;
    }
    let within = |span: &Range<usize>| {
        both.each_ref().map(|side| {
            Vec::from_iter(side.iter().filter(|piece| span.contains(&piece.columns.start)))
        })
    };
    let owners = |span: &Range<usize>| {
        within(span)
            .map(|pieces| BTreeSet::from_iter(pieces.iter().flat_map(|piece| piece.owners.clone())))
    };
    let mut spans = Vec::<Range<usize>>::new();
    for &end in ends[0].intersection(&ends[1]) {
        let span = spans.last().map_or(0, |last| last.end)..end;
        match spans.last_mut() {
            Some(last) if owners(last) == owners(&span) => last.end = end,
            _ => spans.push(span),
        }
    }
    let segment = |span: &Range<usize>| {
        let pieces = within(span);
        let total = |side: usize, at: &usize| {
            pieces[side].iter().map(|piece| piece.values.get(at)).sum::<Option<f32>>()
        };
        let pair =
            |(at, norm): (&usize, &f32)| Some((*at, [total(0, at)? / norm, total(1, at)? / norm]));
        Segment { owners: owners(span), values: diff.norms.iter().filter_map(pair).collect() }
    };
    Some(spans.iter().map(segment).collect())
}
