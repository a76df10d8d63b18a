//! Lines up two shardings of one site, to tell whose part of the result differs.

use std::{collections::BTreeSet, ops::Range};

use tpgate_base::ids::{Rank, Site};
use tpgate_evidence::trace_journal::Rows;

use super::{noise::Gap, side::Side};

/// What one run of columns adds to each token's result, and the ranks that hold it.
struct Piece {
    columns: Range<usize>,
    owners: Vec<Rank>,
    values: Rows<f32>,
}

/// Columns whose edges both runs have.
pub struct Segment {
    pub owners: [BTreeSet<Rank>; 2],
    /// Both runs' values, over the norm of the result.
    values: Rows<[f32; 2]>,
}

impl Segment {
    pub fn pairs(&self, positions: &[usize]) -> Vec<[f32; 2]> {
        positions.iter().filter_map(|at| self.values.get(at).copied()).collect()
    }

    /// The root mean square of the difference; infinite if a value is not finite.
    pub fn error(&self, positions: &[usize]) -> f32 {
        let pairs = self.pairs(positions);
        let squares: f32 = pairs.iter().map(|[a, b]| (a - b).powi(2)).sum();
        if squares.is_nan() { f32::INFINITY } else { (squares / pairs.len().max(1) as f32).sqrt() }
    }
}

/// The side's pieces in order, if they cover its columns once. With `sent`, a rank that recorded
/// its partial is one piece: that is what it really put in, where pieces are worked out again.
fn pieces(side: &Side, site: Site, sent: bool) -> Option<Vec<Piece>> {
    let mut all = Vec::new();
    for (rank, traced) in side.at(site) {
        let piece = |columns, values| Piece { columns, owners: vec![rank], values };
        if !traced.partial.is_empty() && (sent || traced.pieces.is_empty()) {
            // Without columns, a rank can only be set against the same rank of an equal world.
            let edges = traced.columns.first().zip(traced.columns.last());
            let columns = edges.map_or(rank.0..rank.0 + 1, |(&first, &last)| first..last);
            all.push(piece(
                columns,
                traced.partial.iter().map(|(&at, row)| (at, row.total())).collect(),
            ));
            continue;
        }
        for (index, edges) in traced.columns.windows(2).enumerate().filter(|(_, it)| it[0] < it[1])
        {
            all.push(piece(
                edges[0]..edges[1],
                traced.pieces.iter().map(|(&at, row)| (at, row[index])).collect(),
            ));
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

/// The finest segments that tell ranks apart. Empty if the shardings cannot be lined up.
pub fn segments(sides: &[Side; 2], site: Site, gap: &Gap) -> Vec<Segment> {
    let cut = |sent| {
        let both = [pieces(&sides[0], site, sent)?, pieces(&sides[1], site, sent)?];
        line_up(&both, gap)
    };
    // Of equally fine cuts the last is taken.
    [false, true].into_iter().filter_map(cut).max_by_key(Vec::len).unwrap_or_default()
}

fn line_up(both: &[Vec<Piece>; 2], gap: &Gap) -> Option<Vec<Segment>> {
    let ends =
        both.each_ref().map(|side| BTreeSet::from_iter(side.iter().map(|it| it.columns.end)));
    if ends[0].last() != ends[1].last() {
        return None;
    }
    let within = |span: &Range<usize>| {
        both.each_ref()
            .map(|side| Vec::from_iter(side.iter().filter(|it| span.contains(&it.columns.start))))
    };
    let owners = |span: &Range<usize>| {
        within(span)
            .map(|pieces| BTreeSet::from_iter(pieces.iter().flat_map(|it| it.owners.clone())))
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
            pieces[side].iter().map(|it| it.values.get(at)).sum::<Option<f32>>()
        };
        let pair =
            |(at, norm): (&usize, &f32)| Some((*at, [total(0, at)? / norm, total(1, at)? / norm]));
        Segment { owners: owners(span), values: gap.norms.iter().filter_map(pair).collect() }
    };
    Some(spans.iter().map(segment).collect())
}
