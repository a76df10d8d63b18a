//! Finds the checkpoint and the adapters that a recording is measured against.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tpgate_checker::recording::SameModel;
use tpgate_checkpoint::{Checkpoint, Source, adapter_digest};
use tpgate_evidence::{
    folder::TraceHeader,
    tap::{Adapter, EngineCheckpoint, Recording, Stages},
};

use super::Args;

pub fn open(model: &str, with_head: bool) -> Result<Checkpoint> {
    Checkpoint::open(Source::locate(model, None)?, with_head)
}

/// The folder that the engine loaded from, if this host has it, and otherwise the model's name.
fn recorded_model(loaded: &EngineCheckpoint) -> &str {
    let folder = loaded.folder.as_ref().filter(|folder| Path::new(folder).is_dir());
    folder.unwrap_or(&loaded.model)
}

fn open_recorded(args: &Args, stages: Stages, with_head: bool) -> Result<(String, Checkpoint)> {
    let run = args.run.display();
    let loaded = stages.0[0].checkpoint.as_ref().with_context(|| {
        format!("{run}: the tap did not record the engine's checkpoint; pass --model")
    })?;
    let checkpoint = open(recorded_model(loaded), with_head).with_context(|| {
        format!("{run}: cannot open the engine's checkpoint (--model would name a copy)")
    })?;
    Ok((loaded.model.clone(), checkpoint))
}

/// Whether the folder has recordings from after a trainer replaced the engine's weights.
fn has_several_weights(run: &Path) -> bool {
    let is_replaced =
        |it: &Recording| TraceHeader::read(&it.path).is_ok_and(|it| it.weights_replaced);
    Recording::all_in(run).iter().any(is_replaced)
}

/// Returns what the user calls the checkpoint, and the checkpoint. If the engine's weights
/// `were_replaced`, there is none unless one has all of them.
pub fn choose(
    args: &Args,
    stages: Stages,
    were_replaced: bool,
) -> Result<Option<(String, Checkpoint)>> {
    let with_head =
        stages.0.iter().flat_map(|rank| &rank.steps).any(|step| !step.logits.is_empty());
    let given = |model: &String| anyhow::Ok((model.clone(), open(model, with_head)?));
    let is_same = |(model, checkpoint): &(String, Checkpoint)| {
        SameModel { model, checkpoint, stages }.has_same_tensors()
    };
    let has_several = were_replaced || !args.models.is_empty() && has_several_weights(&args.run);
    for model in args.models.iter().filter(|_| has_several || args.models.len() > 1) {
        if let Some(found) = Some(given(model)?).filter(is_same) {
            return Ok(Some(found));
        }
    }
    let recorded = || open_recorded(args, stages, with_head);
    let found = has_several.then(recorded).and_then(Result::ok).filter(is_same);
    if found.is_some() || were_replaced {
        return Ok(found);
    }
    args.models.first().map_or_else(recorded, given).map(Some)
}

/// Gives the checkpoint a request's adapter, or none. The error says why that request cannot be audited.
pub fn use_adapter(
    args: &Args,
    checkpoint: &mut Checkpoint,
    adapter: Option<&Adapter>,
) -> Result<()> {
    let Some(Adapter { path, digest }) = adapter else { return checkpoint.use_adapter(None) };
    let digest = digest.with_context(|| {
        format!("the tap found no adapter_config.json and adapter_model.safetensors in its adapter {path}")
    })?;
    let mut folders = args.adapters.iter().cloned().chain([PathBuf::from(path)]);
    let folder = folders.find(|it| adapter_digest(it).is_ok_and(|it| it == digest)).with_context(|| {
        format!("its adapter {path} is missing or has changed; pass --adapter with the files that the engine loaded")
    })?;
    checkpoint.use_adapter(Some(&folder))
}
