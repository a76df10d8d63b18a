//! The tensor-parallel decoder, and the unsharded reference that it is checked against.
//!
//! A [`Model`] holds one rank's shard of the heads, MLP rows and vocabulary. Its forward pass is a
//! series of sites: the embedding, each layer's attention (or DeltaNet) and MLP, and the LM head.
//! At each site the rank computes a partial, and an all-reduce sums the partials of all ranks. The
//! model does not know which device runs it, which transport sums its partials, or that it is being
//! checked.
//!
//! The [`Reference`] computes what each rank's partial should be at one site, and [`audit_site`]
//! measures the ranks' partials against it.

mod attention;
mod block;
mod deltanet;
mod hooks;
mod layers;
mod mlp;
mod positions;
mod reference;
mod site_module;
mod weights;

use anyhow::Result;
use tpgate_base::ids::{Site, TokenId};
use tpgate_checkpoint::{Checkpoint, Config, plan::ShardSpec};
use tpgate_evidence::Reduction;
use tpgate_kernels::{Kernels, Tensor};

pub use self::{
    block::{Block, LayerState},
    hooks::{Collective, Tap},
    layers::{RmsNorm, RowParallelLinear},
    positions::Positions,
    reference::{
        Reference,
        assignment::CheckAssignment,
        audit::{Partials, SiteAudit, SiteInputs, audit_site},
        measure,
        rows::{Difference, Rows},
        shard_ranges,
    },
    site_module::SiteModule,
    weights::{CheckpointWeights, LoadedWeights, WeightSource},
};

/// One rank's shard of the decoder.
pub struct Model {
    config: Config,
    embed: site_module::VocabParallelEmbedding,
    layers: Vec<(Site, site_module::Sublayer)>,
    head: site_module::ParallelLmHead,
}

/// The kernels, the all-reduce and the tap that one forward pass uses.
pub struct ForwardPass<'a> {
    pub kernels: &'a dyn Kernels,
    pub collective: &'a dyn Collective,
    pub tap: &'a mut dyn Tap,
}

impl ForwardPass<'_> {
    /// Computes this rank's partial at a site and all-reduces it, calling the tap before and after.
    fn reduce_site(
        &mut self,
        site: Site,
        step: std::ops::Range<usize>,
        partial: impl FnOnce() -> Result<Tensor>,
    ) -> Result<Tensor> {
        tpgate_base::progress::update(|progress| progress.site = Some(site));
        let start = step.start;
        self.tap.before_site(site, step);
        let partial = partial()?;
        let call = Reduction { site, start, elements: partial.len() };
        let sum = self.collective.all_reduce(self.kernels, call, &partial)?;
        self.tap.after_all_reduce(site, partial, &sum);
        Ok(sum)
    }
}

impl Model {
    pub fn new(
        k: &dyn Kernels,
        checkpoint: &Checkpoint,
        shard: &ShardSpec,
        loaded: &LoadedWeights,
    ) -> Result<Self> {
        let config = &checkpoint.config;
        let weights = |site| loaded.at_site(k, config, checkpoint.layout.at(config, site));
        let sublayer =
            |&site: &Site| Ok((site, site_module::Sublayer::new(&weights(site), site, shard)?));
        Ok(Self {
            config: config.clone(),
            embed: site_module::VocabParallelEmbedding::new(&weights(Site::EMBED), shard)?,
            layers: config.sites(false)[1..].iter().map(sublayer).collect::<Result<_>>()?,
            head: site_module::ParallelLmHead::new(&weights(Site::LOGITS), shard)?,
        })
    }

    /// Returns an empty KV cache or recurrent state for each sublayer, to start a new sequence.
    pub fn new_state(&self, kv_capacity: usize) -> Vec<LayerState> {
        self.layers.iter().map(|_| LayerState::with_kv_capacity(kv_capacity)).collect()
    }

    /// Runs `tokens`, the first of which is at position `start`, through all layers. Returns the
    /// last token's hidden state.
    pub fn forward(
        &self,
        pass: &mut ForwardPass,
        state: &mut [LayerState],
        tokens: &[TokenId],
        start: usize,
    ) -> Result<Tensor> {
        let k = pass.kernels;
        let step = start..start + tokens.len();
        pass.tap.on_tokens(tokens);
        let mut x =
            pass.reduce_site(Site::EMBED, step.clone(), || self.embed.partial(k, tokens))?;
        let positions = Positions::new(&self.config, step.clone());
        for ((site, sublayer), state) in self.layers.iter().zip(state) {
            let sum = pass
                .reduce_site(*site, step.clone(), || sublayer.partial(k, &x, &positions, state))?;
            x = k.add(&x, &sum)?;
        }
        k.take_rows(&x, x.rows - 1..x.rows)
    }

    /// Returns the logits of the whole vocabulary for the token at `position`.
    pub fn logits(
        &self,
        pass: &mut ForwardPass,
        hidden: &Tensor,
        position: usize,
    ) -> Result<Tensor> {
        let k = pass.kernels;
        pass.reduce_site(Site::LOGITS, position..position + 1, || self.head.partial(k, hidden))
    }

    /// Returns the embedding of a prompt: its last hidden state after the final norm, scaled to
    /// unit length.
    pub fn embedding(&self, k: &dyn Kernels, hidden: &Tensor) -> Result<Vec<f32>> {
        let pooled = k.read(&self.head.norm.apply(k, hidden)?)?;
        let length = pooled.iter().map(|value| value * value).sum::<f32>().sqrt();
        Ok(pooled.iter().map(|value| value / length).collect())
    }
}
