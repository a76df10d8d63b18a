//! Audits the final norm, the logits and the tokens that were chosen from them.

use std::ops::Range;

use anyhow::Result;
use tpgate_base::{ids::Site, sync::lock};
use tpgate_evidence::{
    measurement::Stage,
    tap::{TapJournal, TensorName},
};
use tpgate_numerics::projection::Sketch;

use super::{
    Auditor, chosen,
    pass::{Missing, PassAudit},
    stream,
};
use crate::{
    ByRank, causes::no_other_cause, reference::head::HeadReference,
    reference::shard_ranges::tiling, sample::Sample,
};

/// How many tokens' logits are computed at a time.
const CHUNK_ROWS: usize = 16;

pub struct HeadAudit {
    pub head: HeadReference,
    /// Each rank's part of the vocabulary, if the tap knew it.
    pub shards: Option<Vec<Range<usize>>>,
}

impl HeadAudit {
    pub fn load(auditor: &Auditor) -> Result<Self> {
        let vocabulary = auditor.checkpoint.config.vocab_size;
        // An engine may pad the vocabulary with rows of zeros, which add nothing to a sketch.
        let clip = |range: Range<usize>| range.start.min(vocabulary)..range.end.min(vocabulary);
        let shards =
            TapJournal::columns(auditor.stages.at(Site::LOGITS), Site::LOGITS, Some(vocabulary));
        let head = HeadReference::whole(&auditor.reference())?;
        Ok(Self { head, shards: shards.map(|shards| shards.into_iter().map(clip).collect()) })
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

    pub fn check(&self, mut pass: PassAudit) -> Result<()> {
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
        for chunk in positions.chunks(CHUNK_ROWS) {
            let rows: Vec<usize> = chunk.iter().map(|&at| pass.pass.rows[at]).collect();
            let input = auditor.shared_rows(Site::LOGITS, TensorName::Input, &rows)?;

            let mut logits = self.head.logits(&auditor.reference(), &(0..width), &input)?;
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
