//! Finds out how an engine divides a block of experts among its ranks.
//!
//! Engines keep that in too many forms for a tap to read, and a wrong map from experts to ranks is
//! one of the faults to find. So the usual ways are tried on some recorded tokens, and the one that
//! is nearest to the partials is taken. All of them add up to the same right result.

use std::ops::Range;

use anyhow::Result;
use tpgate_base::ids::Expert;
use tpgate_checkpoint::{MoeConfig, layout::TensorSpec};
use tpgate_evidence::tap::ExpertSharding;
use tpgate_kernels::{Kernels, Tensor};
use tpgate_numerics::{projection::Lanes, routing::Route};

use super::recorded::Outputs;
use crate::{
    ByRank,
    recording::Auditor,
    reference::{
        Loading,
        expert_slices::{ExpertSlices, ExpertTerm},
    },
    sample::MIN_NORM,
};

/// A rank's partials fit if they are this near, relative to the block's result.
const FITS: f64 = 0.03;

/// How the routed experts are divided.
#[derive(Clone, PartialEq)]
pub enum Split {
    /// Every rank has the whole result, or only that can be judged.
    Whole,
    /// Each rank's intermediate rows of every expert.
    Rows(Vec<Range<usize>>),
    /// The rank that has each expert.
    Experts(Vec<usize>),
}

/// How the shared expert is divided.
#[derive(Clone)]
pub enum Shared {
    Rows(Vec<Range<usize>>),
    /// Each rank computes all of it, and puts this share into its partial. What is left of it is
    /// added after the all-reduce.
    Shares(Vec<f32>),
}

/// The two usual ways to divide a count: the first ranks get one more, or the last ones get less.
fn divisions(count: usize, world: usize) -> Vec<Vec<Range<usize>>> {
    let ranges = |start: &dyn Fn(usize) -> usize| {
        (0..world).map(|rank| start(rank)..start(rank + 1)).collect()
    };
    let mut both: Vec<Vec<_>> = vec![
        ranges(&|rank| rank * (count / world) + rank.min(count % world)),
        ranges(&|rank| count.min(rank * count.div_ceil(world))),
    ];
    both.dedup();
    both
}

impl Split {
    fn in_order(ranges: Vec<Range<usize>>) -> Self {
        let owners = ranges.into_iter().enumerate().flat_map(|(rank, own)| own.map(move |_| rank));
        Self::Experts(owners.collect())
    }

    fn round_robin(moe: &MoeConfig, world: usize) -> Self {
        Self::Experts((0..moe.experts).map(|expert| expert % world).collect())
    }

    fn all(moe: &MoeConfig, world: usize) -> Vec<Self> {
        let experts = divisions(moe.experts, world).into_iter().map(Self::in_order);
        let rows = divisions(moe.width, world).into_iter().map(Self::Rows);
        rows.chain(experts).chain([Self::round_robin(moe, world), Self::Whole]).collect()
    }

    /// What the routed experts add to each term of the sum. `slices` come from [`Self::slices`].
    /// `each` is shown every expert's part.
    pub fn partials(
        &self,
        auditor: &Auditor,
        k: &dyn Kernels,
        slices: &ExpertSlices,
        x: &Tensor,
        routes: &[Route],
        each: &mut dyn FnMut(ExpertTerm) -> Result<()>,
    ) -> Result<Vec<Tensor>> {
        let routes =
            Vec::from_iter(routes.iter().map(|route| route.only(|it| it != Expert::Shared)));
        let runs = |rank, _, expert: Expert| match (self, expert) {
            (Self::Experts(owners), Expert::Routed(index)) => owners[index] == rank,
            _ => false,
        };
        let owners = matches!(self, Self::Experts(_)).then_some((auditor.ranks.len(), &runs as _));
        slices.partials(&auditor.reference().on(k), x, &routes, owners, each)
    }

    fn slices(&self, specs: &[TensorSpec], moe: &MoeConfig) -> ExpertSlices {
        let rows = match self {
            Self::Rows(rows) => rows.clone(),
            Self::Whole | Self::Experts(_) => Vec::from_iter(std::iter::once(0..moe.width)),
        };
        ExpertSlices::new(specs, rows, Vec::new(), Loading::Resident)
    }
}

impl Shared {
    fn all(moe: &MoeConfig, world: usize) -> Vec<Self> {
        let shares = |share: &dyn Fn(usize) -> f32| Self::Shares((0..world).map(share).collect());
        // The last is a fault, which the check of the sum then names.
        let whole = [
            shares(&|_| 0.0),
            shares(&|rank| f32::from(rank == 0)),
            shares(&|_| 1.0 / world as f32),
            shares(&|_| 1.0),
        ];
        let rows = divisions(moe.shared_width, world).into_iter().map(Self::Rows);
        if moe.shared_width == 0 { whole[..1].to_vec() } else { rows.chain(whole).collect() }
    }

    fn slices(&self, specs: &[TensorSpec], moe: &MoeConfig) -> ExpertSlices {
        let rows = match self {
            Self::Rows(rows) => rows.clone(),
            Self::Shares(_) => Vec::from_iter(std::iter::once(0..moe.shared_width)),
        };
        ExpertSlices::new(specs, Vec::new(), rows, Loading::Resident)
    }
}

/// A way to divide the block, with the weights cut in that way.
pub struct Sharding {
    pub split: Split,
    pub routed: ExpertSlices,
    pub shared: Shared,
    pub shared_slices: ExpertSlices,
}

impl Sharding {
    /// The way that the tap has stated, where no partials were recorded to find it from.
    pub fn stated(
        specs: &[TensorSpec],
        moe: &MoeConfig,
        how: ExpertSharding,
        world: usize,
    ) -> Self {
        let rows = |count| divisions(count, world).swap_remove(0);
        let split = match how {
            ExpertSharding::Unknown => Split::Whole,
            ExpertSharding::Rows => Split::Rows(rows(moe.width)),
            ExpertSharding::InOrder => Split::in_order(rows(moe.experts)),
            ExpertSharding::RoundRobin => Split::round_robin(moe, world),
        };
        let shared = match split {
            Split::Whole => Shared::Shares(vec![1.0; world]),
            _ => Shared::Rows(rows(moe.shared_width)),
        };
        let (routed, shared_slices) = (split.slices(specs, moe), shared.slices(specs, moe));
        Self { split, routed, shared, shared_slices }
    }
}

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

    fn sharding(&self, split: Split, routed: ExpertSlices, shared: Shared) -> Sharding {
        let shared = if split == Split::Whole {
            Shared::Shares(vec![1.0; self.auditor.ranks.len()])
        } else {
            shared
        };
        Sharding { shared_slices: shared.slices(self.specs, self.moe), split, routed, shared }
    }

    pub fn whole(&self) -> Sharding {
        let routed = Split::Whole.slices(self.specs, self.moe);
        self.sharding(Split::Whole, routed, Shared::Shares(Vec::new()))
    }

    /// `likely` is tried first, and is taken if it fits.
    pub fn find(
        &self,
        routes: &[Route],
        outputs: &Outputs,
        likely: Option<&Split>,
    ) -> Result<Sharding> {
        let Self { auditor, input, .. } = self;
        let (world, rows) = (auditor.ranks.len(), 0..self.rows.len());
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
            let slices = split.slices(self.specs, self.moe);
            let terms =
                split.partials(auditor, auditor.k, &slices, input, routes, &mut |_| Ok(()))?;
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
            if misfits.iter().all(|it| *it <= FITS) {
                return Ok(self.sharding(split, slices, shared.clone()));
            }
            if best.as_ref().is_none_or(|best| total(&misfits) < total(&best.0)) {
                best = Some((misfits, self.sharding(split, slices, shared.clone())));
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
