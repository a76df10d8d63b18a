//! Rebuilds the input of each site for the reference.

use anyhow::Result;
use tpgate_checkpoint::Config;
use tpgate_kernels::{Kernels, Tensor};
use tpgate_model::next_residual;

/// The residual stream, rebuilt from the all-reduce results. Because it is not copied from the
/// model, a mistake in a rank's own residual addition shows at the next site.
pub struct Residual<'a> {
    config: &'a Config,
    /// It has one tensor for each step.
    pub steps: Vec<Tensor>,
}

impl<'a> Residual<'a> {
    pub fn new(config: &'a Config) -> Self {
        Self { config, steps: Vec::new() }
    }

    pub fn add(&mut self, k: &dyn Kernels, results: &[Tensor]) -> Result<()> {
        let next =
            |(step, sum): (usize, _)| next_residual(k, self.config, self.steps.get(step), sum);
        self.steps = results.iter().enumerate().map(next).collect::<Result<Vec<Tensor>>>()?;
        Ok(())
    }

    /// Returns the last `count` rows, or `None` before the embedding has been added.
    pub fn last(&self, k: &dyn Kernels, count: usize) -> Result<Option<Tensor>> {
        if self.steps.is_empty() {
            return Ok(None);
        }
        let all = k.stack(&self.steps)?;
        k.take_rows(&all, all.rows - count..all.rows).map(Some)
    }
}
