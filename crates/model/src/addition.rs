//! What becomes of a site's sum: it may be normalised and scaled, and is added to the residual.

use anyhow::Result;
use tpgate_base::ids::Site;
use tpgate_checkpoint::layout::Role;
use tpgate_kernels::{Kernels, Tensor};

use super::{RmsNorm, SiteWeights};

pub struct Addition {
    pub norm: Option<RmsNorm>,
    pub multiplier: f32,
}

impl Addition {
    pub fn new(weights: &SiteWeights, site: Site) -> Result<Self> {
        let (config, precision) = (weights.config, weights.kernels().numerics().precision);
        let has_norm = config.has_post_norms && site.layer.is_some();
        let multiplier = match site {
            Site::EMBED => config.multipliers.embedding_in(precision),
            _ => config.multipliers.residual,
        };
        Ok(Self { norm: has_norm.then(|| weights.norm(Role::PostNorm)).transpose()?, multiplier })
    }

    /// What is added to the residual.
    pub fn term(&self, k: &dyn Kernels, sum: &Tensor) -> Result<Tensor> {
        let normed = self.norm.as_ref().map(|it| it.apply(k, sum)).transpose()?;
        k.scale(normed.as_ref().unwrap_or(sum), self.multiplier)
    }

    /// The residual after the site. There is none before the embedding.
    pub fn apply(&self, k: &dyn Kernels, before: Option<&Tensor>, sum: &Tensor) -> Result<Tensor> {
        let term = self.term(k, sum)?;
        before.map_or(Ok(term.clone()), |x| k.add(x, &term))
    }
}
