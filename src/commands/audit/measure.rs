//! Measures one recording against the engine's checkpoint.

use anyhow::{Context, Result};
use tpgate_base::text;
use tpgate_checker::{
    Pools, Workers,
    recording::{Auditor, SameModel},
};
use tpgate_checkpoint::Checkpoint;
use tpgate_evidence::{
    audit::{Audit, RequestAudit},
    tap::Stages,
};
use tpgate_judge::audit::TappedRun;
use tpgate_numerics::{precision::Numerics, quantizer::Quantizing};

use super::{Args, checkpoints};
use crate::{device::ReferenceDevice, progress::Progress, workers::Part};

const REPLACED: &str = "the engine's weights were replaced, and no checkpoint here has those that the tap \
                        saw it get; pass --model with one that has them, in the type that they were sent in";

pub struct Measurer<'a> {
    args: &'a Args,
    pub on: ReferenceDevice,
    workers: Workers,
}

/// A recording of the cache shows the embedding only as a part of the first layer.
fn measured_sites(checkpoint: &Checkpoint, stages: Stages) -> usize {
    checkpoint.config.sites(true).len() - usize::from(stages.0[0].cache.is_some())
}

fn unfinished(why: &str) -> RequestAudit {
    RequestAudit { unfinished: Some(why.to_owned()), ..RequestAudit::default() }
}

/// The indices of the requests that have one arithmetic and one adapter. Each group takes a pass
/// through the checkpoint.
fn groups(tapped: &TappedRun) -> Vec<Vec<usize>> {
    let kind = |at: usize| (&tapped.arithmetics[at], &tapped.requests[at].adapter);
    let mut groups = Vec::<Vec<usize>>::new();
    for index in (0..tapped.requests.len()).filter(|at| !tapped.requests[*at].passes.is_empty()) {
        match groups.iter_mut().find(|group| kind(group[0]) == kind(index)) {
            Some(group) => group.push(index),
            None => groups.push(vec![index]),
        }
    }
    groups
}

impl<'a> Measurer<'a> {
    pub fn open(args: &'a Args, part: &mut Part) -> Result<Self> {
        Ok(Self { args, on: part.device()?, workers: part.workers })
    }

    /// Returns the checkpoint with its name, set up as the engine had it, and the settings in which
    /// that differs from its own config. There is none if the engine's weights are in no checkpoint.
    pub fn checkpoint(
        &self,
        tapped: &TappedRun,
        stages: Stages,
    ) -> Result<Option<(String, Checkpoint, Vec<String>)>> {
        let (args, run) = (self.args, || self.args.run.display().to_string());
        let Some((model, mut checkpoint)) =
            checkpoints::choose(args, stages, tapped.has_replaced_weights())?
        else {
            return Ok(None);
        };
        SameModel { model: &model, checkpoint: &checkpoint, stages }
            .ensure_same_shapes(&tapped.requests)?;
        let settings =
            stages.0[0].config.as_ref().map(|settings| checkpoint.use_settings(settings));
        let overrides = settings.transpose().with_context(run)?.unwrap_or_default();
        let mut quantizing = tapped.arithmetics.iter().map(|it| it.quantizing);
        let quantizing = quantizing.find(|it| *it != Quantizing::default()).unwrap_or_default();
        checkpoint.quantize(quantizing).with_context(run)?;
        Ok(Some((model, checkpoint, overrides)))
    }

    /// Fills in `audit`, and returns the checkpoint that it was measured against, if there is one.
    pub fn measure(
        &self,
        tapped: &TappedRun,
        stages: Stages,
        audit: &mut Audit,
        pools: &mut Pools,
    ) -> Result<Option<Checkpoint>> {
        let (args, first) = (self.args, stages.0[0]);
        let found = self.checkpoint(tapped, stages)?;
        let config = found
            .as_ref()
            .map(|it| it.1.config.fields().map(|it| format!("{it:?}")))
            .transpose()?;
        self.workers.ensure_same("their checkpoints", &config)?;
        let Some((model, mut checkpoint, overrides)) = found else {
            audit.requests = vec![unfinished(REPLACED); tapped.requests.len()];
            return Ok(None);
        };
        audit.sites = measured_sites(&checkpoint, stages);
        let (mut requests, mut has_digests) =
            (vec![RequestAudit::default(); tapped.requests.len()], true);
        for group in groups(tapped) {
            let adapter = tapped.requests[group[0]].adapter.as_ref();
            let loaded = checkpoints::use_adapter(args, &mut checkpoint, adapter);
            self.workers.ensure_same("their adapters", &loaded.is_ok())?;
            let measured = match loaded {
                Ok(()) => {
                    let same = SameModel { model: &model, checkpoint: &checkpoint, stages };
                    self.measure_group(tapped, &group, &same, pools, &mut has_digests)?
                }
                Err(error) => vec![unfinished(&format!("{error:#}")); group.len()],
            };
            group.into_iter().zip(measured).for_each(|(index, audit)| requests[index] = audit);
        }

        let has_digests = !self.workers.all_gather("digests", &has_digests)?.contains(&false);
        let mut notes = vec![text::printable(&format!("audited against {model}"))];
        if !has_digests {
            SameModel { model: &model, checkpoint: &checkpoint, stages }
                .ensure_not_all_wrong(&requests, tapped.threshold(audit.sites))?;
            notes[0] += "; the tap had no digests of the engine's files to compare with it";
        }
        notes.extend((!overrides.is_empty()).then(|| {
            let lines = text::printable(&overrides.join("; "));
            format!(
                "the engine's own config was used, which differs from the checkpoint's: {lines}"
            )
        }));
        if checkpoint.config.changes_logits() && !first.scaled_logits {
            let note = "the tap cannot tell if it saw the logits before `logits_scaling` and a soft cap \
                    or after them, so a fault in those shows only in the odds of sampled tokens";
            notes.push(note.to_owned());
        }
        notes.extend(checkpoint.quantization_note());
        (audit.requests, audit.notes, audit.model) = (requests, notes, model);
        Ok(Some(checkpoint))
    }

    /// Returns each request's audit. It clears `has_digests` unless the tap had one of every tensor.
    fn measure_group(
        &self,
        tapped: &TappedRun,
        group: &[usize],
        same: &SameModel,
        pools: &mut Pools,
        has_digests: &mut bool,
    ) -> Result<Vec<RequestAudit>> {
        let (device, SameModel { checkpoint, stages, .. }) = (&self.on.device, *same);
        let (sites, arithmetic) =
            (checkpoint.config.sites(true).len(), &tapped.arithmetics[group[0]]);
        let threshold = tapped.threshold(measured_sites(checkpoint, stages));
        let (precision, backend) = (arithmetic.precision, &device.backend);
        let own = Auditor::precision_for(stages, precision);
        let kernels = device.kernels(Numerics { precision: own, exact: false })?;
        let requests = Vec::from_iter(group.iter().map(|index| &tapped.requests[*index]));
        let tokens: usize = requests.iter().map(|request| request.own_rows().count()).sum();
        let is_first = self.workers.rank == 0;
        if is_first && !self.args.follow {
            text::print_error(&format!(
                "auditing {} requests, {tokens} tokens in {precision}, on the {backend} back end",
                requests.len()
            ));
        }
        let (progress, mut done) = (Progress::new(), 0);
        let (k, cores) = (&*kernels, self.on.cores);
        let auditor = Auditor::new(k, checkpoint, stages, arithmetic, &requests, threshold, cores);
        // A site's tensors are digested just before they are loaded, so that the disk is read once.
        auditor.run(self.workers, pools, &mut |site| {
            // A recording of the cache goes through the sites once for each batch of requests.
            if is_first {
                progress.show(&format!("auditing {site}"), done % sites, sites);
            }
            done += 1;
            *has_digests &= same.ensure_same_tensors(site)?;
            Ok(())
        })
    }
}
