//! The decoder, for one share of the heads and rows. It does not know which device runs it, which
//! transport sums its partials, or that anyone is checking.

mod attention;
mod audit;
mod block;
mod deltanet;
mod hooks;
mod loaded;
pub mod measure;
mod mlp;
mod reference;
mod rows;
pub mod shares;
mod stage;

use anyhow::Result;
pub use audit::{Partials, SiteAudit, SiteInputs, audit_site};
pub use block::{Block, LayerState, Positions, RowParallel};
pub use hooks::{Collective, Tap};
pub use loaded::{LoadedWeights, Norm, Stored, Weights};
pub use reference::Reference;
pub use rows::{Difference, Rows};
pub use stage::Stage;
use tpgate_base::ids::{Site, TokenId};
use tpgate_checkpoint::{Checkpoint, Config, plan::ShardSpec};
use tpgate_evidence::Reduction;
use tpgate_kernels::{Kernels, Tensor};

pub struct Model {
    config: Config,
    embed: stage::Embed,
    layers: Vec<(Site, stage::Sublayer)>,
    head: stage::Head,
}

/// What one pass runs on.
pub struct Pass<'a> {
    pub kernels: &'a dyn Kernels,
    pub collective: &'a dyn Collective,
    pub tap: &'a mut dyn Tap,
}

impl Pass<'_> {
    fn sum(
        &mut self,
        site: Site,
        launch: std::ops::Range<usize>,
        partial: impl FnOnce() -> Result<Tensor>,
    ) -> Result<Tensor> {
        tpgate_base::progress::update(|progress| progress.site = Some(site));
        let start = launch.start;
        self.tap.entering(site, launch);
        let partial = partial()?;
        let call = Reduction { site, start, elements: partial.len() };
        let sum = self.collective.all_reduce(self.kernels, call, &partial)?;
        self.tap.summed(site, partial, &sum);
        Ok(sum)
    }
}

impl Model {
    pub fn new(
        k: &dyn Kernels,
        checkpoint: &Checkpoint,
        share: &ShardSpec,
        loaded: &LoadedWeights,
    ) -> Result<Self> {
        let config = &checkpoint.config;
        let parts = |site| loaded.parts(k, config, checkpoint.layout.at(config, site));
        let sublayer = |&site: &Site| Ok((site, stage::Sublayer::new(&parts(site), site, share)?));
        Ok(Self {
            config: config.clone(),
            embed: stage::Embed::new(&parts(Site::EMBED), share)?,
            layers: config.sites(false)[1..].iter().map(sublayer).collect::<Result<_>>()?,
            head: stage::Head::new(&parts(Site::LOGITS), share)?,
        })
    }

    /// Fresh state for one run of one case.
    pub fn state(&self) -> Vec<LayerState> {
        self.layers.iter().map(|_| LayerState::default()).collect()
    }

    /// Feeds the tokens at `start` and on, and gives the last one's hidden state.
    pub fn forward(
        &self,
        pass: &mut Pass,
        state: &mut [LayerState],
        tokens: &[TokenId],
        start: usize,
    ) -> Result<Tensor> {
        let k = pass.kernels;
        let launch = start..start + tokens.len();
        pass.tap.fed(tokens);
        let mut x = pass.sum(Site::EMBED, launch.clone(), || self.embed.partial(k, tokens))?;
        let span = Positions::new(&self.config, launch.clone());
        for ((site, sublayer), state) in self.layers.iter().zip(state) {
            let sum = pass.sum(*site, launch.clone(), || sublayer.partial(k, &x, &span, state))?;
            x = k.add(&x, &sum)?;
        }
        k.take_rows(&x, x.rows - 1..x.rows)
    }

    /// The whole vocabulary's logits for the token at `position`.
    pub fn logits(&self, pass: &mut Pass, hidden: &Tensor, position: usize) -> Result<Tensor> {
        let k = pass.kernels;
        pass.sum(Site::LOGITS, position..position + 1, || self.head.partial(k, hidden))
    }

    /// The last token's normalised state, at length 1.
    pub fn embedding(&self, k: &dyn Kernels, hidden: &Tensor) -> Result<Vec<f32>> {
        let pooled = k.read(&self.head.norm.apply(k, hidden)?)?;
        let length = pooled.iter().map(|value| value * value).sum::<f32>().sqrt();
        Ok(pooled.iter().map(|value| value / length).collect())
    }
}
