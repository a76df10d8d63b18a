//! Rebuilds the input of each site for the reference.

use anyhow::Result;
use tpgate_kernels::{Kernels, Tensor};

/// The residual stream, rebuilt from the all-reduce results. Because it is not copied from the
/// model, a mistake in a rank's own residual addition shows at the next site.
#[derive(Default)]
pub struct Residual(pub Vec<Tensor>);

impl Residual {
    pub fn add(&mut self, k: &dyn Kernels, results: &[Tensor]) -> Result<()> {
        self.0 = match self.0.is_empty() {
            true => results.to_vec(),
            false => {
                self.0.iter().zip(results).map(|(x, sum)| k.add(x, sum)).collect::<Result<_>>()?
            }
        };
        Ok(())
    }

    /// Returns the last `count` rows, or `None` before the embedding has been added.
    pub fn last(&self, k: &dyn Kernels, count: usize) -> Result<Option<Tensor>> {
        if self.0.is_empty() {
            return Ok(None);
        }
        let all = k.stack(&self.0)?;
        k.take_rows(&all, all.rows - count..all.rows).map(Some)
    }
}
