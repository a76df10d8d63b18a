//! Finds out how an engine divides a block of experts among its ranks.
//!
//! Engines keep that in too many forms for a tap to read, and a wrong map from experts to ranks is
//! one of the faults to find. So the usual ways are tried on some recorded tokens, and the one that
//! is nearest to the partials is taken. All of them add up to the same right result.

use anyhow::Result;
use tpgate_checkpoint::{MoeConfig, layout::TensorSpec};
use tpgate_evidence::tap::ExpertSharding;
use tpgate_kernels::Tensor;
use tpgate_numerics::{projection::Lanes, routing::Route};

use super::recorded::Outputs;
use crate::{
    ByRank,
    recording::Auditor,
    reference::{
        expert_slices::ExpertSlices,
        sharding::{Routed, Sharding, Shared, Split},
    },
    sample::MIN_NORM,
};

/// A rank's partials fit if they are this near, relative to the block's result.
const FITS: f64 = 0.03;

/// Some recorded tokens of one block.
pub struct Probe<'a> {
    pub auditor: &'a Auditor<'a>,
    pub specs: &'a [TensorSpec],
    pub moe: &'a MoeConfig,
    /// Their rows in the journals, and their inputs.
    pub rows: &'a [usize],
    pub input: Tensor,
}

impl Probe<'_> {
    fn lanes(&self, partials: &[Tensor]) -> Result<ByRank<Lanes>> {
        let of_term = |partial: &Tensor| {
            let sketches = self.auditor.sketch_rows(&self.auditor.k.read(partial)?, partial.cols);
            Ok(sketches.iter().map(|it| it.lanes).collect())
        };
        partials.iter().map(of_term).collect()
    }

    fn of_shared_slices(&self, slices: &ExpertSlices, routes: &[Route]) -> Result<ByRank<Lanes>> {
        self.lanes(&slices.shared(&self.auditor.reference(), &self.input, routes)?)
    }

    /// What each rank's partial has of the shared expert.
    fn of_shared(
        &self,
        shared: &Shared,
        whole: &[Lanes],
        routes: &[Route],
    ) -> Result<ByRank<Lanes>> {
        let of_rank =
            |&share: &f32| whole.iter().map(|it| Lanes::default().plus(share, *it)).collect();
        match shared {
            Shared::Rows(_) => self.of_shared_slices(&shared.slices(self.specs, self.moe), routes),
            Shared::Shares(shares) => Ok(shares.iter().map(of_rank).collect()),
        }
    }

    pub fn whole(&self) -> Sharding {
        Sharding::stated(self.specs, self.moe, ExpertSharding::Unknown, self.auditor.stages.width())
    }

    /// `likely` is tried first, and is taken if it fits.
    pub fn find(
        &self,
        routes: &[Route],
        outputs: &Outputs,
        likely: Option<&Split>,
    ) -> Result<Sharding> {
        let Self { auditor, input, .. } = self;
        let (world, rows) = (auditor.stages.width(), 0..self.rows.len());
        let unsharded = self.whole();
        let shared_whole = self.of_shared_slices(&unsharded.shared_slices, routes)?.remove(0);
        let all_shared = Shared::all(self.moe, world);
        let of_shared = all_shared.iter().map(|it| self.of_shared(it, &shared_whole, routes));
        let of_shared = of_shared.collect::<Result<Vec<_>>>()?;

        let mut splits = Split::all(self.moe, world);
        splits.sort_by_key(|split| Some(split) != likely);
        let (mut best, mut totals) = (None::<(Vec<f64>, Sharding)>, Vec::new());
        // A row that is not finite counts as a poor fit, and not as an infinitely poor one.
        let misfit = |totals: &[Lanes], distance: &dyn Fn(usize) -> f64| {
            let of_row = |row: usize| (distance(row) / totals[row].length().max(MIN_NORM)).min(2.0);
            rows.clone().map(of_row).sum::<f64>() / rows.len() as f64
        };
        for split in splits {
            let routed = Routed::new(split, self.specs, self.moe, world);
            let terms = routed.partials(&auditor.reference(), input, routes, &mut |_| Ok(()))?;
            let terms = self.lanes(&terms)?;
            let of_row =
                |row: usize| terms.iter().map(move |it| it[row]).chain([shared_whole[row]]);
            totals = rows.clone().map(of_row).map(Lanes::total).collect();
            let misfits = |shared: &ByRank<Lanes>| -> Vec<f64> {
                let distance = |rank: usize, row: usize| {
                    let got = outputs.partials[rank][row].unwrap_or_default().lanes;
                    got.minus(terms[rank % terms.len()][row]).minus(shared[rank][row]).length()
                };
                (0..world).map(|rank| misfit(&totals, &|row| distance(rank, row))).collect()
            };
            let total = |misfits: &[f64]| misfits.iter().sum::<f64>();
            let options = all_shared.iter().zip(of_shared.iter().map(misfits));
            let Some((shared, misfits)) =
                options.min_by(|a, b| total(&a.1).total_cmp(&total(&b.1)))
            else {
                continue;
            };
            let sharding = Sharding::new(routed, shared.clone(), self.specs, self.moe);
            if misfits.iter().all(|it| *it <= FITS) {
                return Ok(sharding);
            }
            if best.as_ref().is_none_or(|best| total(&misfits) < total(&best.0)) {
                best = Some((misfits, sharding));
            }
        }
        // If the result is right although the partials are not, the engine has a way of its own.
        let distance = |row| {
            outputs.result_lanes(row).map_or(f64::NAN, |it| it[0].minus(totals[row]).length())
        };
        let of_result = misfit(&totals, &distance);
        let best = best.filter(|(misfits, _)| {
            of_result > FITS || misfits.iter().all(|it| *it < 4.0 * of_result)
        });
        Ok(best.map_or(unsharded, |(_, sharding)| sharding))
    }
}
