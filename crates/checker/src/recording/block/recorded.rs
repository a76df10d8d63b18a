//! Sorts what a block returned on each rank into partials and results.

use anyhow::Result;
use tpgate_base::ids::Site;
use tpgate_evidence::tap::TensorName;
use tpgate_numerics::projection::{Lanes, Sketch};

use super::expected::part_of;
use crate::{
    ByRank,
    recording::{Auditor, pass::Missing, stream::Replica},
};

/// Every row has a partial on all ranks, or a result on all ranks, or both.
pub struct Outputs {
    /// If every rank computes the whole block, its result counts as its partial.
    pub partials: ByRank<Option<Sketch>>,
    pub results: ByRank<Option<Sketch>>,
}

impl Outputs {
    pub fn read(auditor: &Auditor, site: Site, rows: &[usize], is_sharded: bool) -> Result<Self> {
        let read = |name| auditor.sketches(site, name, rows);
        let (partials, results) = (read(TensorName::Partial)?, read(TensorName::Result)?);
        let (mut own, outputs) = (Self { partials, results }, read(TensorName::Output)?);
        let mut returned = Vec::new();
        for row in 0..outputs[0].len() {
            // Ranks return the same rows only if something has summed them.
            let ranks = outputs.iter().zip(&own.results);
            returned.clear();
            returned.extend(
                ranks.filter_map(|(output, result)| output[row].or(result[row]).map(Replica)),
            );
            let has_copies = (1..returned.len()).any(|at| returned[..at].contains(&returned[at]));
            for (rank, output) in outputs.iter().enumerate() {
                let (partial, result) = (&mut own.partials[rank][row], &mut own.results[rank][row]);
                if !is_sharded {
                    *result = result.or(output[row]);
                    *partial = *result;
                } else if has_copies {
                    *result = result.or(output[row]);
                } else {
                    *partial = partial.or(output[row]);
                }
            }
            if !own.has_partials(row) && own.result_lanes(row).is_none() {
                return Err(Missing::tensor(site, TensorName::Result).into());
            }
        }
        Ok(own)
    }

    pub fn part(&self, rows: std::ops::Range<usize>) -> Self {
        Self { partials: part_of(&self.partials, &rows), results: part_of(&self.results, &rows) }
    }

    /// The results alone. Where a row has none, the sum of its partials stands in.
    pub fn summed(&self) -> Self {
        let sum = |row: usize| {
            let lanes = Lanes::total(self.partials.iter().filter_map(|it| Some(it[row]?.lanes)));
            Sketch { lanes, norm: lanes.length() as f32 }
        };
        let rows = 0..self.results[0].len();
        let results = rows.clone().map(|row| self.results[0][row].or_else(|| Some(sum(row))));
        Self { partials: vec![vec![None; rows.len()]], results: vec![results.collect()] }
    }

    /// The largest finite norm that any rank recorded for the row.
    pub fn largest_norm(&self, row: usize) -> f64 {
        let norms = self.partials.iter().chain(&self.results).filter_map(|it| Some(it[row]?.norm));
        norms.filter(|it| it.is_finite()).fold(0.0, f32::max).into()
    }

    pub fn has_partials(&self, row: usize) -> bool {
        self.partials.iter().all(|rank| rank[row].is_some())
    }

    pub fn has_unseen_partials(&self) -> bool {
        self.partials.iter().flatten().any(Option::is_none)
    }

    /// Each rank's result, if all have one.
    pub fn result_lanes(&self, row: usize) -> Option<Vec<Lanes>> {
        self.results.iter().map(|rank| Some(rank[row]?.lanes)).collect()
    }
}
