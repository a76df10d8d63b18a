//! Runs consecutive blocks of the whole model, with each one's partials kept apart. It is for
//! sources that see nothing between those blocks.

use std::ops::Range;

use anyhow::{Context, Result};
use tpgate_base::ids::{Op, Site};
use tpgate_evidence::tap::ExpertSharding;
use tpgate_kernels::{Kernels, KvCache, Perturbed, Tensor};
use tpgate_model::{LayerState, Positions, RmsNorm, Router};
use tpgate_numerics::routing::RouterLogits;

use super::{
    Loading, Reference,
    dense::DenseReference,
    experts::norm_and_router,
    shard_ranges::{closing_width, tiling},
    sharding::Sharding,
};

/// A partial's direction is found by making it this much larger.
pub const STEP: f32 = 0.01;

/// How an engine divides one block among its ranks.
pub struct Division {
    pub world: usize,
    /// Each rank's columns of the closing projection, unless all of them have it whole.
    pub columns: Option<Vec<Range<usize>>>,
    pub experts: ExpertSharding,
    /// The experts are divided among the ranks of this many replicas.
    pub replicas: usize,
}

pub struct Experts {
    norm: RmsNorm,
    pub router: Router,
    sharding: Sharding,
}

pub enum Kind {
    Dense(Box<DenseReference>),
    Experts(Box<Experts>),
}

pub struct Block {
    pub site: Site,
    pub kind: Kind,
    /// For each term of the block's sum, the ranks that compute it.
    pub ranks: Vec<Vec<usize>>,
    /// If the replicas share the experts, this many leading terms are those of their ranks.
    pub holders: usize,
    /// The same block without its adapter, if it has one.
    pub plain: Option<DenseReference>,
}

/// The experts that each row goes to.
pub type Chosen = Vec<Vec<usize>>;

/// What a block needs besides its input.
#[derive(Default)]
pub struct State {
    pub recurrent: LayerState,
    /// The router's own choice is taken where this is absent, and is then left here.
    pub chosen: Option<Chosen>,
}

/// Some blocks, and one chunk of a request's positions.
#[derive(Clone, Copy)]
pub struct Chunk<'a> {
    pub reference: &'a Reference<'a>,
    pub blocks: &'a [Block],
    pub positions: &'a Positions<'a>,
    /// The engine's keys and values for the first of the blocks. Without them, attention keeps its
    /// own in its state.
    pub cache: Option<&'a KvCache>,
    pub perturbed: Option<&'a Perturbed<'a>>,
}

impl Block {
    /// `loading` applies to a dense block alone.
    pub fn load(
        reference: &Reference,
        site: Site,
        division: Division,
        loading: Loading,
    ) -> Result<Self> {
        let Division { world, columns, experts: stated, replicas } = division;
        let (config, all) = (&reference.checkpoint.config, Vec::from_iter(0..world));
        if site.op == Op::Moe {
            let moe = config.moe.as_ref().context("no experts")?;
            let specs = reference.specs(site);
            let (sharding, ranks, holders) = match stated {
                ExpertSharding::Unknown => {
                    (Sharding::stated(&specs, moe, stated, world), vec![all], 0)
                }
                _ if replicas > 1 => {
                    let holders = replicas * world;
                    let ranks = vec![all; holders + usize::from(moe.shared_width > 0)];
                    (Sharding::over_replicas(&specs, moe, stated, [holders, world]), ranks, holders)
                }
                _ => {
                    let ranks = all.into_iter().map(|rank| vec![rank]).collect();
                    (Sharding::stated(&specs, moe, stated, world), ranks, 0)
                }
            };
            let (norm, router) = norm_and_router(reference, site)?;
            return Ok(Self {
                site,
                kind: Kind::Experts(Experts { norm, router, sharding }.into()),
                ranks,
                holders,
                plain: None,
            });
        }
        let total = closing_width(config, site).context("not a block")?;
        let columns = columns.unwrap_or_else(|| vec![0..total; world]);
        let terms =
            tiling(&columns, total).context("the ranks' shards do not make up the block")?;
        let holders =
            |term: &Range<usize>| all.iter().copied().filter(|it| columns[*it] == *term).collect();
        let ranks = terms.iter().map(holders).collect();
        let dense = DenseReference::load(reference, site, &(0..1), &terms, loading)?;
        let plain = dense.without_adapter(reference)?;
        Ok(Self { site, kind: Kind::Dense(dense.into()), ranks, holders: 0, plain })
    }
}

impl Experts {
    pub fn logits(&self, k: &dyn Kernels, x: &Tensor) -> Result<Vec<RouterLogits>> {
        self.router.rounded_logits(k, &self.norm.apply(k, x)?)
    }
}

impl<'a> Chunk<'a> {
    pub fn kernels(&self) -> &'a dyn Kernels {
        self.perturbed.map_or(self.reference.kernels, |it| it)
    }

    fn dense_partials(
        &self,
        dense: &DenseReference,
        x: &Tensor,
        state: &mut LayerState,
    ) -> Result<Vec<Tensor>> {
        let k = self.kernels();
        let normed = dense.block.norm.apply(k, x)?;
        let whole = match dense.block.attention().zip(self.cache) {
            Some((attention, cache)) => attention.attend(k, self.positions.of(&normed), cache)?,
            None => dense.block.after_norm(k, self.positions.of(&normed), state)?,
        };
        dense.project(k, &whole)
    }

    /// What a block's adapter has added to each of its `terms`. There are none if it has no adapter.
    pub fn adapter_parts(
        &self,
        at: usize,
        x: &Tensor,
        terms: &[Tensor],
        before: &LayerState,
    ) -> Result<Vec<Tensor>> {
        let (k, Some(plain)) = (self.kernels(), &self.blocks[at].plain) else {
            return Ok(Vec::new());
        };
        let without = self.dense_partials(plain, x, &mut before.without_cache())?;
        terms.iter().zip(without).map(|(term, it)| k.add(term, &k.scale(&it, -1.0)?)).collect()
    }

    /// Each term of a block's sum.
    pub fn partials(&self, at: usize, x: &Tensor, state: &mut State) -> Result<Vec<Tensor>> {
        let k = self.kernels();
        let experts = match &self.blocks[at].kind {
            Kind::Experts(experts) => experts,
            Kind::Dense(dense) => return self.dense_partials(dense, x, &mut state.recurrent),
        };
        let (router, x) = (&experts.router, &experts.norm.apply(k, x)?);
        let logits = router.rounded_logits(k, x)?;
        let likeliest = || logits.iter().map(|it| it.top(router.top_k)).collect();
        let rows = logits.iter().zip(&*state.chosen.get_or_insert_with(likeliest)).enumerate();
        let routes = Vec::from_iter(rows.map(|(row, (it, chosen))| router.route(row, it, chosen)));
        let Sharding { routed, shared_slices, .. } = &experts.sharding;
        let reference = &self.reference.on(k);
        let mut terms = routed.partials(reference, x, &routes, &mut |_| Ok(()))?;
        let shared = shared_slices.shared(reference, x, &routes)?;
        if self.blocks[at].holders > 0 {
            terms.extend(shared.into_iter().take(self.blocks[at].ranks.len() - terms.len()));
            return Ok(terms);
        }
        for (term, shared) in terms.iter_mut().zip(&shared) {
            k.index_add(term, &Vec::from_iter(0..x.rows), shared)?;
        }
        Ok(terms)
    }

    /// The residual after a block whose sum has these terms.
    pub fn add(&self, x: &Tensor, terms: &[Tensor]) -> Result<Tensor> {
        let (k, config) = (self.kernels(), &self.reference.checkpoint.config);
        let rounded = |it: &Tensor| self.perturbed.map_or(Ok(it.clone()), |k| k.apply(it.clone()));
        let mut sum = rounded(&terms[0])?;
        for term in &terms[1..] {
            sum = k.add(&sum, &rounded(term)?)?;
        }
        tpgate_model::next_residual(k, config, Some(x), &sum)
    }

    /// The residual `x` as it would be if one of the terms that went into it were [`STEP`] larger.
    pub fn with_larger(&self, x: &Tensor, term: &Tensor) -> Result<Tensor> {
        let (k, config) = (self.kernels(), &self.reference.checkpoint.config);
        k.add(x, &k.scale(term, STEP * config.multipliers.residual)?)
    }

    /// Runs the blocks from the one at `first` on. `states` has an entry for each of those.
    pub fn run(&self, first: usize, mut x: Tensor, states: &mut [State]) -> Result<Tensor> {
        for (at, state) in (first..).zip(states) {
            x = self.add(&x, &self.partials(at, &x, state)?)?;
        }
        Ok(x)
    }
}
