//! Runs the blocks between two views, with each one's partials kept apart.

use std::ops::Range;

use anyhow::{Context, Result};
use tpgate_base::ids::{Op, Site};
use tpgate_evidence::tap::{ExpertSharding, TapJournal};
use tpgate_kernels::{Kernels, KvCache, Perturbed, Tensor};
use tpgate_model::{LayerState, Positions, RmsNorm, Router};
use tpgate_numerics::routing::RouterLogits;

use crate::{
    recording::{Auditor, block::Sharding, closing_width, tiling},
    reference::{Loading, dense::DenseReference, experts::norm_and_router},
};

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
    pub auditor: &'a Auditor<'a>,
    pub blocks: &'a [Block],
    pub positions: &'a Positions<'a>,
    /// The engine's keys and values, if the first of the blocks is attention.
    pub cache: &'a KvCache,
    pub perturbed: Option<&'a Perturbed<'a>>,
}

impl Block {
    pub fn load(auditor: &Auditor, site: Site) -> Result<Self> {
        let (reference, all) = (auditor.reference(), Vec::from_iter(0..auditor.ranks.len()));
        if site.op == Op::Moe {
            let moe = auditor.checkpoint.config.moe.as_ref().context("no experts")?;
            let stated = auditor.ranks[0].cache.map_or(ExpertSharding::Unknown, |it| it.experts);
            let sharding = Sharding::stated(&reference.specs(site), moe, stated, all.len());
            let ranks = match stated {
                ExpertSharding::Unknown => vec![all],
                _ => all.into_iter().map(|rank| vec![rank]).collect(),
            };
            let (norm, router) = norm_and_router(&reference, site)?;
            return Ok(Self {
                site,
                kind: Kind::Experts(Experts { norm, router, sharding }.into()),
                ranks,
            });
        }
        let total = closing_width(auditor.checkpoint, site).context("not a block")?;
        let columns = TapJournal::columns(auditor.ranks, site, Some(total));
        let columns = columns.unwrap_or_else(|| vec![0..total; all.len()]);
        let terms =
            tiling(&columns, total).context("the ranks' shards do not make up the block")?;
        let holders =
            |term: &Range<usize>| all.iter().copied().filter(|it| columns[*it] == *term).collect();
        let ranks = terms.iter().map(holders).collect();
        let dense = DenseReference::load(&reference, site, &(0..1), &terms, Loading::Resident)?;
        Ok(Self { site, kind: Kind::Dense(dense.into()), ranks })
    }
}

impl Experts {
    pub fn logits(&self, k: &dyn Kernels, x: &Tensor) -> Result<Vec<RouterLogits>> {
        self.router.rounded_logits(k, &self.norm.apply(k, x)?)
    }
}

impl<'a> Chunk<'a> {
    pub fn kernels(&self) -> &'a dyn Kernels {
        self.perturbed.map_or(self.auditor.k, |it| it)
    }

    /// Each term of a block's sum.
    pub fn partials(&self, at: usize, x: &Tensor, state: &mut State) -> Result<Vec<Tensor>> {
        let (k, auditor) = (self.kernels(), self.auditor);
        let experts = match &self.blocks[at].kind {
            Kind::Experts(experts) => experts,
            Kind::Dense(dense) => {
                let normed = dense.block.norm.apply(k, x)?;
                let whole = match dense.block.attention() {
                    Some(attention) => {
                        attention.attend(k, self.positions.of(&normed), self.cache)?
                    }
                    None => dense.block.after_norm(
                        k,
                        self.positions.of(&normed),
                        &mut state.recurrent,
                    )?,
                };
                return dense.project(k, &whole);
            }
        };
        let (router, x) = (&experts.router, &experts.norm.apply(k, x)?);
        let logits = router.rounded_logits(k, x)?;
        let likeliest = || logits.iter().map(|it| it.top(router.top_k)).collect();
        let rows = logits.iter().zip(&*state.chosen.get_or_insert_with(likeliest)).enumerate();
        let routes = Vec::from_iter(rows.map(|(row, (it, chosen))| router.route(row, it, chosen)));
        let Sharding { split, routed, shared_slices, .. } = &experts.sharding;
        let mut terms = split.partials(auditor, k, routed, x, &routes, &mut |_| Ok(()))?;
        let shared = shared_slices.shared(&auditor.reference().on(k), x, &routes)?;
        for (term, shared) in terms.iter_mut().zip(&shared) {
            k.index_add(term, &Vec::from_iter(0..x.rows), shared)?;
        }
        Ok(terms)
    }

    /// The residual after a block whose sum has these terms.
    pub fn add(&self, x: &Tensor, terms: &[Tensor]) -> Result<Tensor> {
        let (k, config) = (self.kernels(), &self.auditor.checkpoint.config);
        let rounded = |it: &Tensor| self.perturbed.map_or(Ok(it.clone()), |k| k.apply(it.clone()));
        let mut sum = rounded(&terms[0])?;
        for term in &terms[1..] {
            sum = k.add(&sum, &rounded(term)?)?;
        }
        tpgate_model::next_residual(k, config, Some(x), &sum)
    }

    /// Runs the blocks from the one at `first` on. `states` has an entry for each of those.
    pub fn run(&self, first: usize, mut x: Tensor, states: &mut [State]) -> Result<Tensor> {
        for (at, state) in (first..).zip(states) {
            x = self.add(&x, &self.partials(at, &x, state)?)?;
        }
        Ok(x)
    }
}
