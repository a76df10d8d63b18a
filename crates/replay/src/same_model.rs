//! Makes sure that a replay uses the checkpoint that the rank used. With another one, every value
//! differs, and the diagnosis would blame the hardware.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use tpgate_base::{digest::Digest, ids::Site};
use tpgate_checkpoint::Checkpoint;

use super::recorded::RecordedRun;

pub type Digests = BTreeMap<String, Digest>;

/// How the checkpoint of a replay is related to the rank's.
#[derive(Clone, Copy, PartialEq)]
pub enum Match {
    Same,
    /// The run found the rank's copy wrong, and this is one that it was compared with.
    OtherCopy,
    /// The run has no digests, so only the config is known to be the same.
    Unverified,
}

const ADVICE: &str = "pass the run's checkpoint with --model";

fn check_config(recorded: &RecordedRun, checkpoint: &Checkpoint) -> Result<()> {
    let (mut here, then) = (checkpoint.config.fields()?, &recorded.model.setup.config);
    // An older run has fewer fields.
    here.retain(|key, _| then.contains_key(key));
    if let Some(difference) = tpgate_base::text::differences(&here, then).first() {
        let file = checkpoint.source.label("config.json");
        bail!("{file}: not the config that the rank ran: {difference}; {ADVICE}");
    }
    Ok(())
}

/// The first tensor, in the order of the forward pass, for which `expected` has another digest.
fn first_difference(
    checkpoint: &Checkpoint,
    expected: impl Fn(&str) -> Option<Digest>,
) -> Result<Option<&str>> {
    let mut names: Vec<(&Site, &str)> =
        checkpoint.used.iter().map(|(name, site)| (site, name.as_str())).collect();
    names.sort();
    for (_, name) in names {
        if expected(name) != Some(checkpoint.tensors.digest(name)?) {
            return Ok(Some(name));
        }
    }
    Ok(None)
}

/// Refuses a checkpoint that is not the run's. `moved` says that `--model` named it.
pub fn check(recorded: &RecordedRun, checkpoint: &Checkpoint, moved: bool) -> Result<Match> {
    check_config(recorded, checkpoint)?;
    let (label, rank) = (&checkpoint.tensors.label, recorded.rank);
    let differs = |copy: &Digests| first_difference(checkpoint, |name| copy.get(name).copied());
    let Some(own) = &recorded.digests else {
        if moved
            && let Ok(original) = recorded.open_checkpoint(None)
            && let Some(name) = first_difference(checkpoint, |it| original.tensors.digest(it).ok())?
        {
            bail!(
                "{label}: tensor `{name}` is not the one in {}, which rank {rank} read; {ADVICE}",
                original.tensors.label
            );
        }
        return Ok(Match::Unverified);
    };
    let Some(name) = differs(own)? else { return Ok(Match::Same) };
    for copy in &recorded.other_copies {
        if differs(copy)?.is_none() {
            return Ok(Match::OtherCopy);
        }
    }
    bail!("{label}: tensor `{name}` is not the one that rank {rank} ran with; {ADVICE}")
}
