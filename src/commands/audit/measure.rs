//! Measures one recording against the engine's checkpoint.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use tpgate_base::{refusal::RefusalKind, text};
use tpgate_checker::{
    Pools,
    recording::{Auditor, SameModel},
};
use tpgate_checkpoint::{Checkpoint, Source};
use tpgate_evidence::{
    audit::{Audit, RequestAudit},
    tap::{Arithmetic, EngineCheckpoint, TapJournal},
};
use tpgate_judge::audit::TappedRun;
use tpgate_numerics::precision::{Numerics, Precision};

use super::Args;
use crate::{device::ReferenceDevice, progress::Progress};

pub struct Measurer<'a> {
    args: &'a Args,
    on: ReferenceDevice,
}

pub fn open(model: &str, with_head: bool) -> Result<Checkpoint> {
    Checkpoint::open(Source::locate(model, None)?, with_head)
}

/// A recording of the cache shows the embedding only as a part of the first layer.
fn measured_sites(checkpoint: &Checkpoint, ranks: &[&TapJournal]) -> usize {
    checkpoint.config.sites(true).len() - usize::from(ranks[0].cache.is_some())
}

/// The folder that the engine loaded from, if this host has it, and otherwise the model's name.
fn recorded_model(loaded: &EngineCheckpoint) -> String {
    let folder = loaded.folder.as_ref().filter(|folder| Path::new(folder).is_dir());
    folder.unwrap_or(&loaded.model).clone()
}

/// Returns the checkpoint, and what the user calls it.
fn open_checkpoint(args: &Args, ranks: &[&TapJournal]) -> Result<(String, Checkpoint)> {
    let has_logits = ranks.iter().flat_map(|rank| &rank.steps).any(|step| !step.logits.is_empty());
    if let Some(model) = &args.model {
        return Ok((model.clone(), open(model, has_logits)?));
    }
    let run = args.run.display();
    let loaded = ranks[0].checkpoint.as_ref().with_context(|| {
        format!("{run}: the tap did not record the engine's checkpoint; pass --model")
    })?;
    let checkpoint = open(&recorded_model(loaded), has_logits).with_context(|| {
        format!("{run}: cannot open the engine's checkpoint (--model would name a copy)")
    })?;
    Ok((loaded.model.clone(), checkpoint))
}

fn quantize_as_the_engine(
    checkpoint: &mut Checkpoint,
    tapped: &TappedRun,
    ranks: &[&TapJournal],
) -> Result<()> {
    let any = |is: fn(&Arithmetic) -> bool| tapped.arithmetics.iter().any(is);
    let (inputs, cache) = (any(|it| it.quantized_inputs), any(|it| it.fp8_cache));
    ensure!(
        ranks[0].cache.is_none() || !(inputs || cache),
        RefusalKind::Unsupported.because(
            "a recording of the cache alone cannot be audited if the engine quantises its \
             activations or its cache; record every site"
        )
    );
    if inputs {
        checkpoint.quantize_inputs()?;
    }
    if cache {
        checkpoint.quantize_cache()?;
    }
    Ok(())
}

impl<'a> Measurer<'a> {
    pub fn open(args: &'a Args) -> Result<Self> {
        Ok(Self { args, on: ReferenceDevice::open(args.backend)? })
    }

    /// Fills in `audit`, and returns the checkpoint that it was measured against.
    pub fn measure(
        &self,
        tapped: &TappedRun,
        ranks: &[&TapJournal],
        audit: &mut Audit,
        pools: &mut Pools,
    ) -> Result<Checkpoint> {
        let args = self.args;
        let (model, mut checkpoint) = open_checkpoint(args, ranks)?;
        SameModel { model: &model, checkpoint: &checkpoint, ranks }
            .ensure_same_shapes(&tapped.requests)?;
        let settings = ranks[0].config.as_ref().map(|settings| checkpoint.use_settings(settings));
        let overrides = settings.transpose().context(args.run.display().to_string())?;
        quantize_as_the_engine(&mut checkpoint, tapped, ranks)
            .context(args.run.display().to_string())?;
        let same = SameModel { model: &model, checkpoint: &checkpoint, ranks };
        let (requests, has_digests) = self.measure_requests(tapped, &same, pools)?;
        audit.sites = measured_sites(&checkpoint, ranks);

        let mut notes = vec![text::printable(&format!("audited against {model}"))];
        if !has_digests {
            same.ensure_not_all_wrong(&requests, tapped.threshold(audit.sites))?;
            notes[0] += "; the tap had no digests of the engine's files to compare with it";
        }
        notes.extend(overrides.filter(|lines| !lines.is_empty()).map(|lines| {
            let lines = text::printable(&lines.join("; "));
            format!(
                "the engine's own config was used, which differs from the checkpoint's: {lines}"
            )
        }));
        if checkpoint.config.multipliers.logits != 1.0 && !ranks[0].scaled_logits {
            let note = "the tap cannot tell if it saw the logits before `logits_scaling` or after it, \
                    so that factor shows only in the odds of sampled tokens";
            notes.push(note.to_owned());
        }
        notes.extend(checkpoint.quantization_note());
        (audit.requests, audit.notes, audit.model) = (requests, notes, model);
        Ok(checkpoint)
    }

    /// Returns each request's audit, and whether the tap had a digest of every tensor.
    fn measure_requests(
        &self,
        tapped: &TappedRun,
        same: &SameModel,
        pools: &mut Pools,
    ) -> Result<(Vec<RequestAudit>, bool)> {
        let (device, SameModel { checkpoint, ranks, .. }) = (&self.on.device, same);
        // Nearly every run has one arithmetic, and so one pass through the checkpoint.
        let mut groups = Vec::<(&Arithmetic, Vec<usize>)>::new();
        for (index, arithmetic) in tapped.arithmetics.iter().enumerate() {
            match groups.iter_mut().find(|(known, _)| *known == arithmetic) {
                _ if tapped.requests[index].passes.is_empty() => {}
                Some((_, group)) => group.push(index),
                None => groups.push((arithmetic, vec![index])),
            }
        }
        let (mut audits, mut has_digests) =
            (vec![RequestAudit::default(); tapped.requests.len()], true);
        let sites = checkpoint.config.sites(true).len();
        let threshold = tapped.threshold(measured_sites(checkpoint, ranks));
        for (arithmetic, group) in groups {
            let (precision, backend) = (arithmetic.precision, &device.backend);
            let own = if ranks[0].cache.is_some() { Precision::Fp32 } else { precision };
            let kernels = device.kernels(Numerics { precision: own, exact: false })?;
            let requests = Vec::from_iter(group.iter().map(|index| &tapped.requests[*index]));
            let tokens: usize = requests.iter().map(|request| request.own_rows().count()).sum();
            if !self.args.follow {
                text::print_error(&format!(
                    "auditing {} requests, {tokens} tokens in {precision}, on the {backend} back end",
                    requests.len()
                ));
            }
            let (progress, mut done) = (Progress::new(), 0);
            let (k, in_parallel) = (&*kernels, self.on.in_parallel);
            let auditor =
                Auditor::new(k, checkpoint, ranks, arithmetic, &requests, threshold, in_parallel);
            // A site's tensors are digested just before they are loaded, so that the disk is read once.
            let measured = auditor.run(pools, &mut |site| {
                // A recording of the cache goes through the sites once for each batch of requests.
                progress.show(&format!("auditing {site}"), done % sites, sites);
                done += 1;
                has_digests &= same.ensure_same_tensors(site)?;
                Ok(())
            })?;
            group.into_iter().zip(measured).for_each(|(index, audit)| audits[index] = audit);
        }
        Ok((audits, has_digests))
    }
}
