//! Audits the final norm, the logits and the tokens that were chosen from them.

use std::ops::Range;

use anyhow::Result;
use tpgate_base::ids::Site;
use tpgate_checkpoint::layout::{Role, TensorSpec};
use tpgate_evidence::{
    audit::Sample,
    stage::Stage,
    tap::{TapJournal, TensorName},
};
use tpgate_kernels::Matrix;
use tpgate_model::{LoadedWeights, RmsNorm};
use tpgate_numerics::projection::Sketch;

use crate::{
    Auditor, choice,
    pass::{ByRank, Missing, PassAudit, sample_of_sketches},
    stream, tiling,
};

/// How many tokens' logits are computed at a time.
const CHUNK_ROWS: usize = 16;

pub struct HeadAudit {
    norm: RmsNorm,
    /// An embedding model has none.
    head: Option<Matrix>,
    /// Each rank's part of the vocabulary, if the tap knew it.
    shards: Option<Vec<Range<usize>>>,
}

impl HeadAudit {
    pub fn load(auditor: &Auditor) -> Result<Self> {
        let (k, config) = (auditor.k, &auditor.checkpoint.config);
        let specs = auditor.checkpoint.layout.at(config, Site::LOGITS);
        let whole = |spec: &TensorSpec| Some(spec.whole());
        let loaded = LoadedWeights::load(k, &auditor.weights(), &specs, whole)?;
        let weights = loaded.at_site(k, config, specs);
        // An engine may pad the vocabulary with rows of zeros, which add nothing to a sketch.
        let clip = |range: Range<usize>| {
            range.start.min(config.vocab_size)..range.end.min(config.vocab_size)
        };
        let shards = TapJournal::columns(auditor.ranks, Site::LOGITS, Some(config.vocab_size));
        Ok(Self {
            norm: weights.norm(Role::Norm)?,
            head: weights.matrix(Role::Out).ok(),
            shards: shards.map(|shards| shards.into_iter().map(clip).collect()),
        })
    }

    /// Each rank's own logits, and all the logits as it has gathered them.
    fn recorded(&self, pass: &PassAudit) -> Result<[ByRank<Option<Sketch>>; 2]> {
        let mut own = pass.optional(Site::LOGITS, TensorName::Partial)?;
        let mut gathered = pass.optional(Site::LOGITS, TensorName::Result)?;
        let vocabulary = pass.auditor.checkpoint.config.vocab_size;
        // A tap that does not know the size of the vocabulary may take one shard for all of it.
        for (rank, journal) in pass.auditor.ranks.iter().enumerate() {
            for (index, &row) in pass.pass.rows[pass.positions()].iter().enumerate() {
                let width = || journal.width(Site::LOGITS, TensorName::Result, row);
                if gathered[rank][index].is_some() && width() < Some(vocabulary) {
                    own[rank][index] = gathered[rank][index].take();
                }
            }
        }
        Ok([own, gathered])
    }

    pub fn check(&self, pass: &mut PassAudit) -> Result<()> {
        stream::check_norm(pass, &self.norm)?;
        let (auditor, first) = (pass.auditor, pass.positions().start);
        let [own, gathered] = self.recorded(pass)?;
        let has = |ranks: &ByRank<Option<Sketch>>, at: usize| {
            ranks.iter().filter(|rank| rank[at - first].is_some()).count()
        };
        let positions: Vec<usize> =
            pass.positions().filter(|&at| has(&own, at) + has(&gathered, at) > 0).collect();
        let Some(head) = self.head.as_ref().filter(|_| !positions.is_empty()) else {
            return Ok(());
        };
        let shards = self.shards.as_deref().filter(|shards| tiling(shards, head.rows).is_some());
        let is_covered = |&at: &usize| {
            has(&gathered, at) > 0 || (shards.is_some() && has(&own, at) == own.len())
        };
        if !positions.iter().all(is_covered) {
            return Err(Missing("the recorded logits do not cover the vocabulary".into()).into());
        }

        let products = auditor.products(Site::LOGITS);
        let mut samples: [ByRank<Sample>; 2] = [0, 1].map(|_| vec![Vec::new(); own.len()]);
        for chunk in positions.chunks(CHUNK_ROWS) {
            let rows: Vec<usize> = chunk.iter().map(|&at| pass.pass.rows[at]).collect();
            let input = auditor.shared_rows(Site::LOGITS, TensorName::Input, &rows)?;
            let logits = auditor.k.logits(&auditor.upload(input, auditor.hidden())?, head)?;
            let mut logits = auditor.k.read(&logits)?;
            let first_row = |ranks: &ByRank<Option<Sketch>>| {
                Vec::from_iter(ranks.iter().filter_map(|it| it[chunk[0] - first]))
            };
            let factor = logit_factor(
                auditor,
                &logits[..head.rows],
                &first_row(&own),
                &first_row(&gathered),
            );
            logits.iter_mut().for_each(|logit| *logit *= factor);
            let add = |samples: &mut Vec<Sample>, got: &[Option<Sketch>], expected: &[Sketch]| {
                samples.extend(chunk.iter().zip(expected).filter_map(|(&at, expected)| {
                    let sample =
                        sample_of_sketches(at, &got[at - first]?, expected, products.rounding);
                    Some(products.allow_for_truncation(sample))
                }));
            };
            let whole = auditor.sketch_rows(&logits, head.rows);
            for rank in 0..own.len() {
                add(&mut samples[1][rank], &gathered[rank], &whole);
                if let Some(shards) = shards {
                    let expected = auditor.sketch_columns(&logits, head.rows, &shards[rank]);
                    add(&mut samples[0][rank], &own[rank], &expected);
                }
            }
            for (&position, logits) in chunk.iter().zip(logits.chunks_exact(head.rows)) {
                choice::measure(pass, position, logits, factor)?;
            }
        }
        let has_shards = samples[0].iter().any(|rank| !rank.is_empty());
        pass.judge(Stage::Projection, &samples[0]);
        pass.judge(if has_shards { Stage::Gather } else { Stage::Projection }, &samples[1]);
        pass.audit.logits_checked += positions.len();
        Ok(())
    }
}

/// The factor that the recorded logits should have. Unless the tap knows better, it may have seen
/// them before the model's `logits_scaling` or after it, and one token's norm shows which.
fn logit_factor(auditor: &Auditor, unscaled: &[f32], own: &[Sketch], gathered: &[Sketch]) -> f32 {
    let factor = auditor.checkpoint.config.multipliers.logits;
    if factor == 1.0 || auditor.ranks[0].scaled_logits {
        return factor;
    }
    let got = gathered
        .first()
        .map_or_else(|| own.iter().fold(0f32, |norm, it| norm.hypot(it.norm)), |it| it.norm);
    let ratio = got / auditor.sketch_rows(unscaled, unscaled.len())[0].norm;
    if ratio.ln().abs() < (ratio / factor).ln().abs() { 1.0 } else { factor }
}
