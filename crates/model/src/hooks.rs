//! The two traits through which the model reaches the world outside its own rank.

use anyhow::Result;
use tpgate_base::ids::{Site, TokenId};
use tpgate_evidence::Reduction;
use tpgate_kernels::{Kernels, Tensor};

/// The all-reduce as the model sees it.
pub trait Collective {
    fn all_reduce(
        &self,
        kernels: &dyn Kernels,
        call: Reduction,
        partial: &Tensor,
    ) -> Result<Tensor>;
}

/// Sees what passes through the model, and changes nothing.
pub trait Tap {
    fn fed(&mut self, _tokens: &[TokenId]) {}
    fn entering(&mut self, _site: Site, _launch: std::ops::Range<usize>) {}
    fn summed(&mut self, _site: Site, _partial: Tensor, _sum: &Tensor) {}
}
