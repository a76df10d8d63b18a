//! Audits the final norm, the logits and the tokens that were chosen from them.

use std::ops::Range;

use anyhow::Result;
use tpgate_base::{ids::Site, sync::lock};
use tpgate_evidence::{
    measurement::Stage,
    tap::{TapJournal, TensorName, requests::Pass},
};
use tpgate_numerics::projection::Sketch;

use super::{
    Auditor,
    batches::SiteAudit,
    chosen,
    pass::{CHUNK_ROWS, Missing, PassAudit},
    stream,
};
use crate::{
    ByRank, causes::no_other_cause, reference::head::HeadReference,
    reference::shard_ranges::tiling, sample::Sample,
};

/// How many tokens' logits are computed at a time.
pub const LOGIT_ROWS: usize = 32;

/// Some rows of the recording, and the logits of each.
pub type Logits = (Vec<usize>, Vec<f32>);

pub struct HeadAudit<'a> {
    auditor: &'a Auditor<'a>,
    head: HeadReference,
    /// Each rank's part of the vocabulary, if the tap knew it.
    pub shards: Option<Vec<Range<usize>>>,
}

impl<'a> HeadAudit<'a> {
    pub fn load(auditor: &'a Auditor) -> Result<Self> {
        let vocabulary = auditor.checkpoint.config.vocab_size;
        // An engine may pad the vocabulary with rows of zeros, which add nothing to a sketch.
        let clip = |range: Range<usize>| range.start.min(vocabulary)..range.end.min(vocabulary);
        let shards =
            TapJournal::columns(auditor.stages.at(Site::LOGITS), Site::LOGITS, Some(vocabulary));
        let head = HeadReference::whole(&auditor.reference())?;
        Ok(Self {
            auditor,
            head,
            shards: shards.map(|shards| shards.into_iter().map(clip).collect()),
        })
    }

    /// Each rank's own logits, and all the logits as it has gathered them.
    fn recorded(&self, pass: &PassAudit) -> Result<[ByRank<Option<Sketch>>; 2]> {
        let mut own = pass.optional(Site::LOGITS, TensorName::Partial)?;
        let mut gathered = pass.optional(Site::LOGITS, TensorName::Result)?;
        let vocabulary = pass.auditor.checkpoint.config.vocab_size;
        // A tap that does not know the size of the vocabulary may take one shard for all of it.
        for (rank, journal) in pass.ranks().iter().enumerate() {
            for (index, &row) in pass.pass.rows[pass.positions()].iter().enumerate() {
                let width = || journal.width(Site::LOGITS, TensorName::Result, row);
                if gathered[rank][index].is_some() && width() < Some(vocabulary) {
                    own[rank][index] = gathered[rank][index].take();
                }
            }
        }
        Ok([own, gathered])
    }

    fn rows_with_logits(&self, pass: &Pass) -> Vec<usize> {
        let journal = self.auditor.stages.at(Site::LOGITS)[0];
        pass.rows[pass.first_own..].iter().copied().filter(|it| journal.has_logits(*it)).collect()
    }

    /// The logits of some rows before any multiplier. They are taken from `computed` if it has those.
    pub fn logits(&self, rows: &[usize], computed: &mut Option<Logits>) -> Result<Vec<f32>> {
        if let Some((_, logits)) = computed.take().filter(|it| it.0 == rows) {
            return Ok(logits);
        }
        let input = self.auditor.shared_rows(Site::LOGITS, TensorName::Input, rows)?;
        self.head.logits(
            &self.auditor.reference(),
            &(0..self.auditor.checkpoint.config.vocab_size),
            &input,
        )
    }
}

impl SiteAudit for HeadAudit<'_> {
    type Together = Logits;

    fn rows(&self, pass: &Pass) -> usize {
        self.rows_with_logits(pass).len().max(1) * CHUNK_ROWS / LOGIT_ROWS
    }

    fn compute(&self, passes: &[PassAudit]) -> Result<Vec<Logits>> {
        let each = Vec::from_iter(passes.iter().map(|it| self.rows_with_logits(it.pass)));
        let (rows, width) = (each.concat(), self.auditor.checkpoint.config.vocab_size);
        if rows.is_empty() || self.head.spec.is_none() {
            return Ok(vec![Logits::default(); passes.len()]);
        }
        let all = self.logits(&rows, &mut None)?;
        let mut rest = &all[..];
        let own = |rows: Vec<usize>| {
            let logits = rest.split_off(..rows.len() * width).unwrap_or_default().to_vec();
            (rows, logits)
        };
        Ok(each.into_iter().map(own).collect())
    }

    fn check(&self, mut pass: PassAudit, mut computed: Option<Logits>) -> Result<()> {
        stream::check_norm(&mut pass, &self.head.norm)?;
        let auditor = pass.auditor;
        let (width, rounding) = (auditor.checkpoint.config.vocab_size, pass.series.rounding);
        let [own, gathered] = self.recorded(&pass)?;
        let has = |ranks: &ByRank<Option<Sketch>>, at: usize| {
            ranks.iter().filter(|rank| rank[pass.row(at)].is_some()).count()
        };
        let positions: Vec<usize> =
            pass.positions().filter(|&at| has(&own, at) + has(&gathered, at) > 0).collect();
        if self.head.spec.is_none() || positions.is_empty() {
            return Ok(());
        }
        let shards = self.shards.as_deref().filter(|shards| tiling(shards, width).is_some());
        let is_covered = |&at: &usize| {
            has(&gathered, at) > 0 || (shards.is_some() && has(&own, at) == own.len())
        };
        if !positions.iter().all(is_covered) {
            return Err(Missing("the recorded logits do not cover the vocabulary".into()).into());
        }

        let mut samples: [ByRank<Sample>; 2] = [0, 1].map(|_| vec![Vec::new(); own.len()]);
        for chunk in positions.chunks(LOGIT_ROWS) {
            let rows: Vec<usize> = chunk.iter().map(|&at| pass.pass.rows[at]).collect();
            let mut logits = self.logits(&rows, &mut computed)?;
            let first_row = |ranks: &ByRank<Option<Sketch>>| {
                Vec::from_iter(ranks.iter().filter_map(|it| it[pass.row(chunk[0])]))
            };
            let are_finished =
                are_finished(auditor, &logits[..width], &first_row(&own), &first_row(&gathered));
            if are_finished {
                auditor.checkpoint.config.finish_logits(&mut logits);
            }
            let add = |samples: &mut Vec<Sample>, got: &[Option<Sketch>], expected: &[Sketch]| {
                samples.extend(chunk.iter().zip(expected).filter_map(|(&at, expected)| {
                    let sample = Sample::of_sketches(at, &got[pass.row(at)]?, expected);
                    Some(sample.with_noise(rounding.size).allowing_for(rounding))
                }));
            };
            let whole = auditor.sketch_rows(&logits, width);
            for rank in 0..own.len() {
                add(&mut samples[1][rank], &gathered[rank], &whole);
                if let Some(shards) = shards {
                    let expected = auditor.sketch_columns(&logits, width, &shards[rank]);
                    add(&mut samples[0][rank], &own[rank], &expected);
                }
            }
            for (&position, logits) in chunk.iter().zip(logits.chunks_exact(width)) {
                let choice = chosen::measure(&pass, position, logits, are_finished)?;
                lock(pass.progress).audit.choices.extend(choice);
            }
        }
        let has_shards = samples[0].iter().any(|rank| !rank.is_empty());
        let stages =
            [Stage::Projection, if has_shards { Stage::Gather } else { Stage::Projection }];
        for (stage, samples) in stages.into_iter().zip(&samples) {
            pass.record(pass.check(stage, samples, &no_other_cause)?);
        }
        lock(pass.progress).audit.logits_checked += positions.len();
        Ok(())
    }
}

/// Whether the recorded logits should have the model's `logits_scaling` and soft cap. Unless the tap
/// knows better, it may have seen them before those or after, and one token's norm shows which.
fn are_finished(auditor: &Auditor, raw: &[f32], own: &[Sketch], gathered: &[Sketch]) -> bool {
    let (config, mut finished) = (&auditor.checkpoint.config, raw.to_vec());
    if !config.changes_logits() || auditor.stages.0[0].scaled_logits {
        return true;
    }
    config.finish_logits(&mut finished);
    let got = gathered
        .first()
        .map_or_else(|| own.iter().fold(0f32, |norm, it| norm.hypot(it.norm)), |it| it.norm);
    let distance = |row: &[f32]| (got / auditor.sketch_rows(row, row.len())[0].norm).ln().abs();
    // A cap that hardly changes this row may change another, and is usually applied after the head.
    distance(&finished) + auditor.rounding() < distance(raw)
}
