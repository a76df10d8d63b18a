//! What the ranks should have at a block, and the interface of the two kinds of block.

use std::ops::Range;

use anyhow::Result;
use tpgate_base::ids::Expert;
use tpgate_model::RmsNorm;
use tpgate_numerics::{
    projection::{Lanes, Sketch},
    weight::Weight,
};

use super::recorded::Outputs;
use crate::{
    ByRank,
    causes::Causes,
    recording::pass::{PassAudit, places},
    sample::Samples,
    tested::Tested,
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

/// What the reference and the engine have at a block, for one pass.
#[derive(Clone, Copy)]
pub struct Both<'a> {
    pub pass: &'a PassAudit<'a>,
    pub expected: &'a Expected,
    pub outputs: &'a Outputs,
}

pub trait RecordedBlock: Sync {
    fn norm(&self) -> &RmsNorm;
    fn terms(&self) -> &Terms;
    /// Several passes must be short. `outputs` has the own rows of all, one pass after the other.
    fn expected(&self, passes: &[PassAudit], outputs: &Outputs) -> Result<Vec<Expected>>;
    /// A [`crate::yardstick::PerturbedRun`] of each rank's heads, or else of its partial. The entry
    /// after the last rank's, if there is one, is for the bias.
    fn perturbed_run(&self, both: Both, spans: &[Range<usize>], seed: u64) -> Result<Samples>;
    /// Whether the closing projection quantises its input, or has an adapter.
    fn rounds_again_after_heads(&self) -> bool {
        false
    }
    /// A perturbed run of that projection alone, on the engine's heads.
    fn perturbed_projection(&self, _: Both, _: &[Range<usize>], _seed: u64) -> Result<Samples> {
        Ok(Vec::new())
    }
    /// Fits the causes that this kind of block can have to the errors at some positions.
    fn test_causes(&self, both: Both, positions: &[usize], causes: Causes) -> Result<Vec<Tested>>;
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
    pub samples: Samples,
}

/// What one rank's slice of an expert adds to a row.
#[derive(Clone)]
pub struct ExpertPart {
    pub expert: Expert,
    /// That rank, numbered through the replicas if they share the experts.
    pub holder: usize,
    pub lanes: Lanes,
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
    pub own_experts: ByRank<Vec<ExpertPart>>,
}

/// Some of each rank's rows.
pub fn part_of<T: Clone>(ranks: &ByRank<T>, rows: &Range<usize>) -> ByRank<T> {
    ranks.iter().map(|it| it[rows.clone()].to_vec()).collect()
}

impl Expected {
    /// Gives each pass its own rows.
    pub fn split(self, passes: &[PassAudit]) -> Vec<Self> {
        if passes.len() == 1 {
            return vec![self];
        }
        let part = |rows: Range<usize>| Self {
            heads: self.heads.as_ref().map(|it| Heads {
                rows: it.rows.select(std::slice::from_ref(&rows), 0..it.rows.cols),
                // A pass without its prefix has none.
                samples: Vec::from_iter(
                    it.samples.iter().map(|it| it.get(rows.clone()).unwrap_or_default().to_vec()),
                ),
            }),
            partials: part_of(&self.partials, &rows),
            biases: self.biases.get(rows.clone()).unwrap_or_default().to_vec(),
            bias_shares: self.bias_shares.clone(),
            chosen: self.chosen.get(rows.clone()).unwrap_or_default().to_vec(),
            own_experts: part_of(&self.own_experts, &rows),
        };
        places(passes).map(part).collect()
    }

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
