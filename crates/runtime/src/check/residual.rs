//! Rebuilds the input of each site for the reference.

use anyhow::Result;
use tpgate_base::ids::Site;
use tpgate_kernels::{Kernels, Tensor};
use tpgate_model::Model;

/// The residual stream, rebuilt from the all-reduce results. Because it is not copied from the
/// model, a mistake in a rank's own residual addition shows at the next site.
pub struct Residual<'a> {
    model: &'a Model,
    /// It has one tensor for each step.
    pub steps: Vec<Tensor>,
}

impl<'a> Residual<'a> {
    pub fn new(model: &'a Model) -> Self {
        Self { model, steps: Vec::new() }
    }

    pub fn add(&mut self, k: &dyn Kernels, site: Site, results: &[Tensor]) -> Result<()> {
        let next =
            |(step, sum): (usize, _)| self.model.addition(site).apply(k, self.steps.get(step), sum);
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
