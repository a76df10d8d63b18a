//! Runs consecutive blocks of the whole model, with each one's partials kept apart. It is for
//! sources that see nothing between those blocks.

use std::ops::Range;

use anyhow::{Context, Result};
use tpgate_base::ids::{Op, Site};
use tpgate_evidence::tap::ExpertSharding;
use tpgate_kernels::{Kernels, Perturbed, Tensor};
use tpgate_model::{Addition, Attention, LayerState, Positions, RmsNorm, Router};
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
    addition: Addition,
}

/// The residual before a block and after it, and the block's sum.
#[derive(Clone)]
pub struct Added {
    before: Tensor,
    sum: Tensor,
    pub after: Tensor,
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

/// An engine's own keys and values.
pub trait EngineCache {
    /// Returns the heads for all of a chunk's queries.
    fn attend(&self, k: &dyn Kernels, attention: &Attention, q: &Tensor) -> Result<Tensor>;
}

/// Some blocks, and the positions of the rows that they are run on.
#[derive(Clone, Copy)]
pub struct Chunk<'a> {
    pub reference: &'a Reference<'a>,
    pub blocks: &'a [Block],
    pub positions: &'a Positions<'a>,
    /// The engine's keys and values for the first of the blocks. Without them, attention keeps its
    /// own in its state.
    pub cache: Option<&'a dyn EngineCache>,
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
        let addition = reference.addition(site)?;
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
                addition,
            });
        }
        let total = closing_width(config, site).context("not a block")?;
        let columns = columns.unwrap_or_else(|| vec![0..total; world]);
        let terms =
            tiling(&columns, total).context("the ranks' shards do not make up the block")?;
        let holders =
            |term: &Range<usize>| all.iter().copied().filter(|it| columns[*it] == *term).collect();
        // After a norm, more of one of two terms is the same as less of the other.
        let are_alike = addition.norm.is_some() && terms.len() == 2;
        let ranks =
            terms.iter().map(|it| if are_alike { all.clone() } else { holders(it) }).collect();
        let dense = DenseReference::load(reference, site, &(0..1), &terms, loading)?;
        let plain = dense.without_adapter(reference)?;
        Ok(Self { site, kind: Kind::Dense(dense.into()), ranks, holders: 0, plain, addition })
    }
}

impl Added {
    /// The sum, if a factor on it has a direction that those of its terms do not add up to.
    pub fn normed_sum(&self, block: &Block) -> Option<&Tensor> {
        block.addition.norm.as_ref().map(|_| &self.sum)
    }
}

/// The other choices that a router's `tie` allows, nearest first.
pub fn near_choices(logits: &RouterLogits, tie: f32, from: &[usize]) -> Chosen {
    /// The reference's input of a router is not the engine's to the bit, so a tie is this many times
    /// as wide as rounding the logits alone would make it.
    const TIE_WIDTH: f32 = 4.0;
    let mut all = logits.tied_choices(TIE_WIDTH * tie, from);
    let gap = |it: &[usize]| logits.margin(it).map_or(0.0, |it| it.gap);
    all.retain(|it| gap(it) > 0.0 || gap(from) <= 0.0);
    all.sort_by(|a, b| gap(a).total_cmp(&gap(b)));
    all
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
            Some((attention, cache)) => {
                attention
                    .attend_with(k, self.positions.of(&normed), |q| cache.attend(k, attention, q))?
            }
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

    /// Adds the sum of the terms of the block at `at` to the residual.
    pub fn add(&self, at: usize, x: &Tensor, terms: &[Tensor]) -> Result<Added> {
        let k = self.kernels();
        let rounded = |it: &Tensor| self.perturbed.map_or(Ok(it.clone()), |k| k.apply(it.clone()));
        let mut sum = rounded(&terms[0])?;
        for term in &terms[1..] {
            sum = k.add(&sum, &rounded(term)?)?;
        }
        Ok(Added {
            before: x.clone(),
            after: self.blocks[at].addition.apply(k, Some(x), &sum)?,
            sum,
        })
    }

    /// The residual after a block, if one of the terms of its sum were [`STEP`] larger. A norm would
    /// undo that for the whole sum, so its output is then made larger instead.
    pub fn with_larger(&self, at: usize, added: &Added, term: &Tensor) -> Result<Tensor> {
        let (k, addition) = (self.kernels(), &self.blocks[at].addition);
        match &addition.norm {
            None => k.add(&added.after, &k.scale(term, STEP * addition.multiplier)?),
            Some(_) if term.is(&added.sum) => {
                k.add(&added.after, &k.scale(&addition.term(k, term)?, STEP)?)
            }
            Some(_) => {
                addition.apply(k, Some(&added.before), &k.add(&added.sum, &k.scale(term, STEP)?)?)
            }
        }
    }

    /// Runs the blocks from the one at `first` on. `states` has an entry for each of those.
    pub fn run(&self, first: usize, mut x: Tensor, states: &mut [State]) -> Result<Tensor> {
        for (at, state) in (first..).zip(states) {
            x = self.add(at, &x, &self.partials(at, &x, state)?)?.after;
        }
        Ok(x)
    }
}
