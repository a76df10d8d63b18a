//! The tensor-parallel decoder.
//!
//! A [`Model`] holds one rank's shard of the heads, MLP rows, experts and vocabulary. Its forward
//! pass is a series of sites: the embedding, each layer's attention (or DeltaNet) and MLP (or
//! experts), and the LM head.
//!
//! At each site the rank computes a partial, and an all-reduce sums the partials of all ranks. The
//! model does not know which device runs it, which transport sums its partials, or that it is being
//! checked.

mod addition;
mod attention;
mod block;
mod deltanet;
mod hooks;
mod latent;
mod layers;
mod mlp;
mod moe;
mod positions;
mod router;
mod site_module;
mod weights;

use std::collections::BTreeMap;

use anyhow::Result;
use tpgate_base::ids::{Rank, Site, TokenId};
use tpgate_checkpoint::{Checkpoint, Config, plan::Plan};
use tpgate_evidence::Reduction;
use tpgate_kernels::{Kernels, Tensor};

pub use self::{
    addition::Addition,
    attention::Attention,
    block::{Block, LayerState},
    hooks::{Collective, Exchange, Observer, Tokens},
    layers::{Adapter, RmsNorm, RowParallelLinear},
    positions::{Hidden, Positions},
    router::Router,
    site_module::SiteModule,
    weights::{
        CheckpointWeights, LoadedWeights, SiteWeights, WeightSource, expert_input, expert_output,
        expert_specs,
    },
};

/// One rank's shard of the decoder.
pub struct Model {
    config: Config,
    embed: site_module::VocabParallelEmbedding,
    layers: Vec<(Site, SiteModule)>,
    head: site_module::ParallelLmHead,
    additions: BTreeMap<Site, Addition>,
}

/// The kernels, the all-reduce and the observer that one forward pass uses.
pub struct ForwardPass<'a> {
    pub kernels: &'a dyn Kernels,
    pub collective: &'a dyn Collective,
    pub observer: &'a mut dyn Observer,
}

impl ForwardPass<'_> {
    /// Computes this rank's partial at a site and all-reduces it, calling the observer before and after.
    fn reduce_site(
        &mut self,
        site: Site,
        step: std::ops::Range<usize>,
        partial: impl FnOnce(&mut Self) -> Result<Tensor>,
    ) -> Result<Tensor> {
        tpgate_base::progress::update(|progress| progress.site = Some(site));
        let start = step.start;
        self.observer.before_site(site, step);
        let partial = partial(self)?;
        let call = Reduction { site, start, elements: partial.len() };
        let sum = self.collective.all_reduce(self.kernels, call, &partial)?;
        self.observer.after_all_reduce(site, partial, &sum)?;
        Ok(sum)
    }
}

impl Model {
    pub fn new(
        k: &dyn Kernels,
        checkpoint: &Checkpoint,
        plan: &Plan,
        rank: Rank,
        loaded: &LoadedWeights,
    ) -> Result<Self> {
        let (config, shard) = (&checkpoint.config, plan.shard(rank));
        let weights = |site| loaded.at_site(k, config, checkpoint.layout.at(config, site));
        let sublayer =
            |&site: &Site| Ok((site, SiteModule::new(&weights(site), site, plan, rank)?));
        let addition = |site: Site| Ok((site, Addition::new(&weights(site), site)?));
        Ok(Self {
            additions: config.sites(false).into_iter().map(addition).collect::<Result<_>>()?,
            config: config.clone(),
            embed: site_module::VocabParallelEmbedding::new(&weights(Site::EMBED), shard)?,
            layers: config.sites(false)[1..].iter().map(sublayer).collect::<Result<_>>()?,
            head: site_module::ParallelLmHead::new(&weights(Site::LOGITS), shard)?,
        })
    }

    /// The logits have none.
    pub fn addition(&self, site: Site) -> &Addition {
        &self.additions[&site]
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
        pass.observer.on_tokens(tokens);
        let embedded =
            pass.reduce_site(Site::EMBED, step.clone(), |_| self.embed.partial(k, tokens))?;
        let mut x = self.addition(Site::EMBED).apply(k, None, &embedded)?;
        let positions = Positions::new(&self.config, step.clone());
        for ((site, module), state) in self.layers.iter().zip(state) {
            let sum = pass.reduce_site(*site, step.clone(), |pass| match module {
                SiteModule::Moe(moe) => moe.forward(pass, *site, &x, step.clone()),
                _ => module.partial(k, tokens, positions.of(&x), state),
            })?;
            x = self.addition(*site).apply(k, Some(&x), &sum)?;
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
        let logits = pass
            .reduce_site(Site::LOGITS, position..position + 1, |_| self.head.partial(k, hidden))?;
        if !self.config.changes_logits() {
            return Ok(logits);
        }
        // This is done on the host, since a kernel would round the result.
        let mut values = k.read(&logits)?;
        self.config.finish_logits(&mut values);
        k.tensor(1, logits.cols, values)
    }

    /// Returns the embedding of a prompt: its last hidden state after the final norm, scaled to
    /// unit length.
    pub fn embedding(&self, k: &dyn Kernels, hidden: &Tensor) -> Result<Vec<f32>> {
        let pooled = k.read(&self.head.norm.apply(k, hidden)?)?;
        let length = pooled.iter().map(|value| value * value).sum::<f32>().sqrt();
        Ok(pooled.iter().map(|value| value / length).collect())
    }
}
