//! Audits each rank's largest logits, and the tokens that were chosen, from the engine's own last
//! hidden states.

use std::ops::Range;

use anyhow::Result;
use tpgate_base::sync::lock;
use tpgate_evidence::{measurement::Stage, tap::requests::Pass, trace::TopLogits};

use crate::{
    causes::no_other_cause,
    recording::{
        Auditor,
        batches::SiteAudit,
        chosen,
        head::{HeadAudit, LOGIT_ROWS, Logits},
        pass::{Missing, PassAudit},
    },
    sample::Sample,
};

pub struct TopLogitsAudit<'a> {
    head: HeadAudit<'a>,
    /// Each rank's part of the vocabulary.
    shards: Vec<Range<usize>>,
}

/// The listed logits must be those of their ids, and must be the largest of the rank's shard.
fn compare(position: usize, top: &TopLogits, logits: &[f32], shard: &Range<usize>) -> Sample {
    let (got, mut largest) = (&top.logits.0, logits[shard.clone()].to_vec());
    let at_ids = Vec::from_iter(
        top.ids.iter().map(|id| logits.get(id.index()).copied().unwrap_or(f32::NAN)),
    );
    let descending = |a: &f32, b: &f32| b.total_cmp(a);
    if got.len() < largest.len() {
        largest.select_nth_unstable_by(got.len(), descending);
    }
    largest.resize(got.len(), f32::NAN);
    largest.sort_by(descending);
    let (listed, in_order) =
        (Sample::of_rows(position, got, &at_ids), Sample::of_rows(position, got, &largest));
    Sample {
        error: if in_order.error > listed.error { in_order.error } else { listed.error },
        ..listed
    }
}

impl<'a> TopLogitsAudit<'a> {
    pub fn load(auditor: &'a Auditor) -> Result<Self> {
        let head = HeadAudit::load(auditor)?;
        let whole = vec![0..auditor.checkpoint.config.vocab_size; auditor.stages.width()];
        Ok(Self { shards: head.shards.clone().unwrap_or(whole), head })
    }
}

impl SiteAudit for TopLogitsAudit<'_> {
    type Together = Logits;

    fn rows(&self, pass: &Pass) -> usize {
        self.head.rows(pass)
    }

    fn compute(&self, passes: &[PassAudit]) -> Result<Vec<Logits>> {
        self.head.compute(passes)
    }

    fn check(&self, pass: PassAudit, mut computed: Option<Logits>) -> Result<()> {
        let (auditor, rounding, rows) = (pass.auditor, pass.series.rounding, &pass.pass.rows);
        let size = auditor.checkpoint.config.vocab_size;
        let positions = Vec::from_iter(
            pass.positions()
                .filter(|at| pass.pass.has_prefix() && pass.ranks()[0].has_logits(rows[*at])),
        );
        let mut samples = vec![Vec::new(); self.shards.len()];
        for chunk in positions.chunks(LOGIT_ROWS) {
            let own = Vec::from_iter(chunk.iter().map(|at| rows[*at]));
            let mut logits = self.head.logits(&own, &mut computed)?;
            auditor.checkpoint.config.finish_logits(&mut logits);
            for (&at, logits) in chunk.iter().zip(logits.chunks_exact(size)) {
                for ((rank, shard), samples) in
                    pass.ranks().iter().zip(&self.shards).zip(&mut samples)
                {
                    let top = rank
                        .top_logits(rows[at])?
                        .ok_or_else(|| Missing("a rank recorded no largest logits".to_owned()))?;
                    samples.push(
                        compare(at, &top, logits, shard)
                            .with_noise(rounding.size)
                            .allowing_for(rounding),
                    );
                }
                let choice = chosen::measure(&pass, at, logits, true)?;
                lock(pass.progress).audit.choices.extend(choice);
            }
        }
        pass.record(pass.check(Stage::Projection, &samples, &no_other_cause)?);
        lock(pass.progress).audit.logits_checked += positions.len();
        Ok(())
    }
}
