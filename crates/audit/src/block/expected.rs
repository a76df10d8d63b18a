//! What the ranks should have at a block, and the interface of the references that compute it.

use std::ops::Range;

use anyhow::Result;
use tpgate_base::ids::Expert;
use tpgate_evidence::{audit::Sample, cause::Tested};
use tpgate_model::RmsNorm;
use tpgate_numerics::{
    projection::{Lanes, Sketch},
    weight::Weight,
};

use super::recorded::Outputs;
use crate::{
    causes::Causes,
    pass::{ByRank, PassAudit},
};

/// The terms of a block's sum. Several ranks may compute the same one.
pub struct Terms {
    /// The term that each rank computes, and the first rank that computes each term.
    pub term_of: Vec<usize>,
    pub rank_of_term: Vec<usize>,
}

impl Terms {
    pub fn is_sharded(&self) -> bool {
        self.rank_of_term.len() > 1
    }
}

pub trait BlockReference: Sync {
    fn norm(&self) -> &RmsNorm;
    fn terms(&self) -> &Terms;
    fn expected(&self, pass: &PassAudit, outputs: &Outputs) -> Result<Expected>;
    /// Runs the block with every rounding one step wrong, and adds to `squares` the square of how
    /// far that moves each rank's heads, or else its partial. The entry after the last rank's is
    /// for the bias.
    fn add_perturbed_run(
        &self,
        pass: &PassAudit,
        expected: &Expected,
        spans: &[Range<usize>],
        seed: u64,
        squares: &mut ByRank<f32>,
    ) -> Result<()>;
    /// Fits the causes that this kind of block can have to the errors at some positions.
    fn test_causes(
        &self,
        pass: &PassAudit,
        rows: (&Expected, &Outputs),
        positions: &[usize],
        causes: Causes,
    ) -> Result<Vec<Tested>>;
    /// Whether some rounding error is the same for every token.
    fn rounds_all_tokens_alike(&self) -> bool {
        false
    }
}

/// The reference's heads, and how the engine's differ from them.
pub struct Heads {
    /// All ranks' heads, side by side. A yardstick from their sketches would be far too small
    /// whenever the noise lies in one direction that the sketch happens to shrink.
    pub rows: Weight,
    pub norms: ByRank<f32>,
    pub samples: ByRank<Sample>,
}

#[derive(Default)]
pub struct Expected {
    /// It is absent for an MLP, and if the tap did not see the closing projection's input.
    pub heads: Option<Heads>,
    /// Each partial without the bias, and its dot product with the bias. If there are `heads`, it
    /// is computed from the engine's own.
    pub partials: ByRank<(Sketch, f64)>,
    /// For each row, what the sum must have once although any rank can compute it. That is the
    /// projection's bias, or a shared expert that is not sharded. It is empty if there is neither.
    pub biases: Vec<Sketch>,
    /// The share of that which each rank puts into its partial.
    pub bias_shares: Vec<f32>,
    /// At a block of experts, those that each row went to, and those of them that each rank ran,
    /// with what each adds to the rank's partial.
    pub chosen: Vec<Vec<usize>>,
    pub own_experts: ByRank<Vec<(Expert, Lanes)>>,
}

impl Expected {
    pub fn bias(&self, row: usize) -> Sketch {
        self.biases.get(row).copied().unwrap_or_default()
    }

    pub fn partial(&self, rank: usize, row: usize) -> Sketch {
        self.with_share(rank, row, self.bias_shares[rank])
    }

    /// The partial of a rank that adds `share` of the bias.
    pub fn with_share(&self, rank: usize, row: usize, share: f32) -> Sketch {
        let ((plain, dot), bias) = (self.partials[rank][row], self.bias(row));
        if share == 0.0 {
            return plain;
        }
        let squares = f64::from(plain.norm).powi(2) + f64::from(share * bias.norm).powi(2);
        let norm = (squares + 2.0 * f64::from(share) * dot).abs().sqrt() as f32;
        Sketch { lanes: plain.lanes.plus(share, bias.lanes), norm }
    }
}

pub fn dot(a: &[f32], b: &[f32]) -> f64 {
    let mut sums = [0.0; 8];
    let mut add = |a: &[f32], b: &[f32]| {
        (0..a.len()).for_each(|at| sums[at] += f64::from(a[at]) * f64::from(b[at]));
    };
    let ((whole, rest), (other, other_rest)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    whole.iter().zip(other).for_each(|(a, b)| add(a, b));
    add(rest, other_rest);
    sums.iter().sum()
}

/// What a perturbed run adds to a row's sum of squares. A run that overflows says nothing of the
/// noise, and must not excuse anything.
pub fn squared_move(distance: f64) -> f32 {
    if distance.is_finite() { distance.powi(2) as f32 } else { 0.0 }
}
