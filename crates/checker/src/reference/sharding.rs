//! The ways in which an engine may divide a block of experts among its ranks.

use std::ops::Range;

use anyhow::Result;
use tpgate_base::ids::Expert;
use tpgate_checkpoint::{MoeConfig, layout::TensorSpec};
use tpgate_evidence::tap::ExpertSharding;
use tpgate_kernels::Tensor;
use tpgate_numerics::routing::Route;

use super::{
    Loading, Reference,
    expert_slices::{ExpertSlices, ExpertTerm},
};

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

    pub fn all(moe: &MoeConfig, world: usize) -> Vec<Self> {
        let experts = divisions(moe.experts, world).into_iter().map(Self::in_order);
        let rows = divisions(moe.width, world).into_iter().map(Self::Rows);
        rows.chain(experts).chain([Self::round_robin(moe, world), Self::Whole]).collect()
    }
}

/// The routed experts, with their weights cut as a split has them.
pub struct Routed {
    pub split: Split,
    slices: ExpertSlices,
    world: usize,
}

impl Routed {
    pub fn new(split: Split, specs: &[TensorSpec], moe: &MoeConfig, world: usize) -> Self {
        let rows = match &split {
            Split::Rows(rows) => rows.clone(),
            Split::Whole | Split::Experts(_) => Vec::from_iter(std::iter::once(0..moe.width)),
        };
        Self { split, slices: ExpertSlices::new(specs, rows, Vec::new(), Loading::Resident), world }
    }

    /// What they add to each term of the sum. `each` is shown every expert's part.
    pub fn partials(
        &self,
        reference: &Reference,
        x: &Tensor,
        routes: &[Route],
        each: &mut dyn FnMut(ExpertTerm) -> Result<()>,
    ) -> Result<Vec<Tensor>> {
        let routes =
            Vec::from_iter(routes.iter().map(|route| route.only(|it| it != Expert::Shared)));
        let runs = |rank, _, expert: Expert| match (&self.split, expert) {
            (Split::Experts(owners), Expert::Routed(index)) => owners[index] == rank,
            _ => false,
        };
        let owners = matches!(self.split, Split::Experts(_)).then_some((self.world, &runs as _));
        self.slices.partials(reference, x, &routes, owners, each)
    }
}

impl Shared {
    pub fn all(moe: &MoeConfig, world: usize) -> Vec<Self> {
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

    pub fn slices(&self, specs: &[TensorSpec], moe: &MoeConfig) -> ExpertSlices {
        let rows = match self {
            Self::Rows(rows) => rows.clone(),
            Self::Shares(_) => Vec::from_iter(std::iter::once(0..moe.shared_width)),
        };
        ExpertSlices::new(specs, Vec::new(), rows, Loading::Resident)
    }
}

/// A way to divide the block, with the weights cut in that way.
pub struct Sharding {
    pub routed: Routed,
    pub shared: Shared,
    pub shared_slices: ExpertSlices,
}

impl Sharding {
    /// Ranks that have all the routed experts whole have the shared one whole too.
    pub fn new(routed: Routed, shared: Shared, specs: &[TensorSpec], moe: &MoeConfig) -> Self {
        let whole = Shared::Shares(vec![1.0; routed.world]);
        let shared = if routed.split == Split::Whole { whole } else { shared };
        Self { routed, shared_slices: shared.slices(specs, moe), shared }
    }

    /// The routed experts are divided among the `holders` of all replicas. Each of one replica's
    /// `world` ranks gets their whole sum, with the shared expert.
    pub fn over_replicas(
        specs: &[TensorSpec],
        moe: &MoeConfig,
        how: ExpertSharding,
        [holders, world]: [usize; 2],
    ) -> Self {
        let routed = Self::stated(specs, moe, how, holders).routed;
        Self { routed, ..Self::stated(specs, moe, ExpertSharding::Unknown, world) }
    }

    /// A way that is stated, where no partials were recorded to find it from.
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
        Self::new(
            Routed::new(split, specs, moe, world),
            Shared::Rows(rows(moe.shared_width)),
            specs,
            moe,
        )
    }
}
