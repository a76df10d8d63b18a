//! The built-in suite: a small Qwen3 and a small Qwen2-MoE with seeded weights, and goldens made by
//! transformers. These commands regenerate the goldens, here and likewise in `moe/`:
//!
//! ```text
//! tpgate synth --like crates/runtime/src/builtin/config.json --to /tmp/builtin
//! tpgate golden crates/runtime/src/builtin/suite.json --model /tmp/builtin
//! ```

use anyhow::{Context, Result};
use tpgate_base::files;
use tpgate_checkpoint::{Source, synth::Synth};
use tpgate_manifest::Manifest;

/// The default seed of `tpgate synth`.
const SEED: u64 = 0;

/// The name of the manifest whose model has experts.
pub const MOE: &str = "built-in-moe";

macro_rules! goldens {
    ($folder:literal, $($case:literal),*) => {
        &[$(($case, include_str!(concat!($folder, $case, ".json")))),*]
    };
}

fn with_goldens(manifest: &str, goldens: &[(&str, &str)]) -> Result<Manifest> {
    let mut manifest = Manifest::parse(manifest)?;
    for case in &mut manifest.testcases {
        let golden = goldens.iter().find(|(name, _)| *name == case.name);
        case.golden = Some(files::parse_json(golden.context("a built-in case has no golden")?.1)?);
    }
    Ok(manifest)
}

/// The dense model's manifest comes first.
pub fn manifests() -> Result<Vec<Manifest>> {
    let dense = goldens!("goldens/", "chat", "sampled", "repeated", "long-a", "long-b");
    Ok(vec![
        with_goldens(include_str!("suite.json"), dense)?,
        with_goldens(include_str!("moe/suite.json"), goldens!("moe/goldens/", "experts"))?,
    ])
}

pub fn source(with_experts: bool) -> Result<Source> {
    let config =
        if with_experts { include_str!("moe/config.json") } else { include_str!("config.json") };
    Synth::like(files::parse_json(config)?, SEED)?.in_memory()
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use tpgate_manifest::DEFAULT_CHUNK;

    use super::*;

    #[test]
    fn the_long_prompts_differ_in_the_third_chunk_alone_and_have_different_answers() {
        let manifest = manifests().unwrap().remove(0);
        let case = |name| manifest.testcases.iter().find(|case| case.name == name).unwrap();
        let [a, b] = ["long-a", "long-b"].map(|name| case(name).golden.clone().unwrap());
        let [ours, theirs] = [&a, &b].map(|golden| golden.prompt_token_ids.chunks(DEFAULT_CHUNK));
        let same: Vec<bool> = ours.clone().zip(theirs).map(|(x, y)| x == y).collect();
        assert_eq!(same, [true, true, false, true, true]);
        assert_eq!(ours.collect::<HashSet<_>>().len(), 5);
        assert_ne!(a.steps[0].token, b.steps[0].token);
    }
}
