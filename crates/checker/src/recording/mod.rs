//! The source for a tapped engine, whose work is computed again from the inputs that it really had.
//!
//! The work is ordered by site, so the checkpoint is read once and one site's weights are held at a
//! time. Since every stage starts from the engine's own input, an error does not carry over to the
//! next.

mod alone;
mod batches;
mod block;
mod cache;
mod chosen;
mod head;
mod pass;
mod prefixes;
mod probed;
mod projections;
mod same_model;
mod shares;
mod stream;
mod sums;

use std::{ops::Range, sync::Mutex};

pub use alone::{Earlier, Tables};
use anyhow::Result;
pub use same_model::SameModel;
use tpgate_base::{
    ids::{Op, Site},
    sync::lock,
};
use tpgate_checkpoint::{Checkpoint, plan::Parallelism};
use tpgate_evidence::{
    audit::RequestAudit,
    rounding::{Rounding, rounding},
    statistic::Threshold,
    tap::{
        Arithmetic, ExpertSharding, Stages, TensorName,
        requests::{Pass, Request},
    },
};
use tpgate_kernels::{Kernels, Tensor, cpu::Path};
use tpgate_numerics::{
    precision::Precision,
    projection::{Projection, Sketch},
};

use self::{
    block::BlockAudit,
    head::HeadAudit,
    pass::{Missing, Progress},
    prefixes::{Prefixes, SharedStarts},
    probed::Probed,
};
use crate::{
    ByRank, Pools, Workers,
    reference::{Reference, shard_ranges, sharding::Split},
};

pub type BeforeSite<'a> = &'a mut dyn FnMut(Site) -> Result<()>;

pub struct Auditor<'a> {
    k: &'a dyn Kernels,
    checkpoint: &'a Checkpoint,
    /// Until an audit is finished, its ranks are numbered within their stage.
    stages: Stages<'a>,
    arithmetic: &'a Arithmetic,
    requests: &'a [&'a Request],
    /// One for each request.
    progress: Vec<Mutex<Progress>>,
    probed: Probed,
    shared_starts: SharedStarts,
    threshold: Threshold,
    projection: Projection,
    /// How many cores compute, unless a GPU does.
    cores: Option<usize>,
}

impl<'a> Auditor<'a> {
    /// What its kernels must compute in, for an engine that computes in `own`.
    pub fn precision_for(stages: Stages, own: Precision) -> Precision {
        if stages.0[0].cache.is_some() { Precision::Fp32 } else { own }
    }

    /// The threshold is that of the whole run, which may have more requests than these.
    pub fn new(
        k: &'a dyn Kernels,
        checkpoint: &'a Checkpoint,
        stages: Stages<'a>,
        arithmetic: &'a Arithmetic,
        requests: &'a [&'a Request],
        threshold: Threshold,
        cores: Option<usize>,
    ) -> Self {
        let config = &checkpoint.config;
        let sites = config.sites(false).into_iter();
        let widths = sites.filter_map(|site| shard_ranges::closing_width(config, site));
        let width = widths.chain([config.hidden_size, config.vocab_size]).max().unwrap_or(0);
        let projection = Projection::new(stages.0[0].key, width);
        let begin = |request: &&Request| {
            let longest = request.passes.iter().map(|pass| pass.rows.len()).max();
            let limit = config.context_limit.filter(|(most, _)| longest > Some(*most));
            let unfinished = limit.map(|(most, key)| {
                format!("it reaches position {most}, where the config's {key} takes effect")
            });
            let audit = RequestAudit { unfinished, ..Default::default() };
            Mutex::new(Progress { audit, first_failure: None })
        };
        let (probed, progress) = (Probed::among(requests), requests.iter().map(begin).collect());
        Self {
            k,
            checkpoint,
            stages,
            arithmetic,
            requests,
            progress,
            probed,
            shared_starts: SharedStarts::among(requests),
            threshold,
            projection,
            cores,
        }
    }

    /// Returns an audit for each request. `before_site` is called as each site's turn comes.
    /// `pools` has the evidence of the engine's earlier requests. Only the first of the `workers`
    /// gets the whole result.
    pub fn run(
        &self,
        workers: Workers,
        pools: &mut Pools,
        before_site: BeforeSite,
    ) -> Result<Vec<RequestAudit>> {
        match self.stages.0[0].cache {
            Some(_) => self.run_on_cache(workers, pools, before_site)?,
            None => self.run_on_sites(workers, before_site).and_then(|()| self.join(workers))?,
        }
        Ok(self.finish())
    }

    fn finish(&self) -> Vec<RequestAudit> {
        let mut all =
            Vec::from_iter(self.progress.iter().map(|it| std::mem::take(&mut lock(it).audit)));
        for measured in all.iter_mut().flat_map(|it| &mut it.measurements) {
            measured.rank.0 += self.stages.ranks_at(measured.site).start;
        }
        all
    }

    /// `requests` are the indices of those to audit.
    fn run_on_site(
        &self,
        [site, next]: [Site; 2],
        requests: &[usize],
        last_split: &mut Option<Split>,
    ) -> Result<()> {
        match site.op {
            Op::Embed => self.audit_site(site, requests, &stream::EmbeddingAudit(next)),
            Op::Logits => self.audit_site(site, requests, &HeadAudit::load(self)?),
            _ => self.audit_site(site, requests, &BlockAudit::load(self, site, next, last_split)?),
        }
    }

    fn in_parallel(&self) -> bool {
        self.cores > Some(1)
    }

    /// Puts those that share a prefix next to each other, so that its state is still kept.
    fn by_prefix<'p, T>(&self, mut all: Vec<T>, pass: impl Fn(&T) -> Option<&'p Pass>) -> Vec<T> {
        all.sort_by_key(|it| pass(it).map(|it| &it.rows));
        all
    }

    fn prefixes<T>(&self) -> Prefixes<T> {
        let config = &self.checkpoint.config;
        let values = 2 * config.num_key_value_heads * config.attention_dim();
        Prefixes::new(values * self.k.numerics().precision.bytes())
    }

    /// How the replicas divide the experts and how many there are, if they share them.
    fn experts_over_replicas(&self) -> Option<(ExpertSharding, usize)> {
        let replica = self.stages.0[0].replica?;
        Some((replica.experts?, replica.count.get().into()))
    }

    fn precision(&self) -> Precision {
        self.arithmetic.precision
    }

    fn rounding(&self) -> f32 {
        rounding(self.precision())
    }

    fn rounding_at(&self, site: Site) -> Rounding {
        Rounding::of_engine(self.arithmetic, site.op)
    }

    /// The same for a site whose input was not recorded.
    fn rounding_unseen(&self, site: Site) -> Rounding {
        self.rounding_at(site).with_quantizers(self.checkpoint.quantization_error())
    }

    /// That of the coarsest site, for a reference that runs through all of them in fp32.
    fn rounding_in_fp32(&self) -> Rounding {
        let sites = self.checkpoint.config.sites(true).into_iter().map(|it| self.rounding_at(it));
        let coarsest = sites.max_by(|a, b| a.size.total_cmp(&b.size));
        coarsest.unwrap_or(self.rounding_at(Site::LOGITS)).in_fp32(self.precision())
    }

    /// The whole model as one shard. The recording says how each site is divided.
    fn reference(&self) -> Reference<'a> {
        let Self { k: kernels, checkpoint, .. } = *self;
        Reference { kernels, checkpoint, parallelism: Parallelism::UNSHARDED }
    }

    fn hidden(&self) -> usize {
        self.checkpoint.config.hidden_size
    }

    /// Sketches some columns of each row of a matrix that is `width` wide.
    fn sketch_columns(&self, values: &[f32], width: usize, columns: &Range<usize>) -> Vec<Sketch> {
        let mut sketches = Vec::with_capacity(values.len() / width);
        Path::detect().run(
            #[inline(always)]
            || {
                for row in values.chunks_exact(width) {
                    sketches.push(self.projection.sketch(&row[columns.clone()]));
                }
            },
        );
        sketches
    }

    fn sketch_rows(&self, values: &[f32], width: usize) -> Vec<Sketch> {
        self.sketch_columns(values, width, &(0..width))
    }

    /// Each rank's sketch of each row, where it recorded one.
    fn sketches(
        &self,
        site: Site,
        name: TensorName,
        rows: &[usize],
    ) -> Result<ByRank<Option<Sketch>>> {
        self.stages.at(site).iter().map(|rank| rank.sketches(site, name, rows)).collect()
    }

    /// Uploads whole rows of a tensor that all ranks share, from whichever rank stored them.
    fn shared_rows(&self, site: Site, name: TensorName, rows: &[usize]) -> Result<Tensor> {
        for rank in self.stages.at(site) {
            if let Some(values) = rank.whole_rows(site, name, rows, self.hidden())? {
                return self.upload(values, self.hidden());
            }
        }
        Err(Missing::tensor(site, name).into())
    }

    /// Puts recorded rows on the device. An engine under autocast keeps some of them in fp32.
    fn upload(&self, mut values: Vec<f32>, width: usize) -> Result<Tensor> {
        Path::detect().run(
            #[inline(always)]
            || self.precision().round_all(&mut values),
        );
        self.k.tensor(values.len() / width, width, values)
    }
}
