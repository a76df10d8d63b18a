//! Compares the commands that the ranks were given, since `mpirun` can give each its own.

use std::fmt::Display;

use anyhow::{Result, bail};
use tpgate_base::{ids::Rank, text, vote::Vote};
use tpgate_manifest::{fault::Fault, options::Options};

use crate::comm::Peers;

/// The command that a rank runs.
#[derive(Clone, Copy)]
pub enum RankCommand<'a> {
    Run,
    /// With the one fault to try, if `--inject` named one.
    Controls(Option<&'a Fault>),
}

/// Flags by name, each with its value on one rank.
type Flags = Vec<(&'static str, String)>;

/// A flag that is not the same on all ranks.
pub struct Difference {
    pub flag: &'static str,
    /// Its value on this rank.
    pub own: String,
    values: Vec<(String, Vec<Rank>)>,
}

fn given(value: Option<impl Display>) -> String {
    value.map_or("(unset)".to_owned(), |value| value.to_string())
}

fn list(values: &[impl ToString]) -> String {
    let sorted: std::collections::BTreeSet<String> =
        values.iter().map(ToString::to_string).collect();
    given((!sorted.is_empty()).then(|| Vec::from_iter(sorted).join(",")))
}

/// Returns the flags that must be equal before any work begins, and then those whose effects the
/// judge compares. It has no flag that names a path, because hosts may differ in those.
fn flags(options: &Options) -> (Flags, Flags) {
    // Every field is listed, so that a new flag cannot be forgotten here.
    let Options {
        model: _,
        out: _,
        prompt,
        chat,
        max_new_tokens,
        case,
        tier,
        backend,
        share_gpu,
        precision,
        reduce_precision,
        expert_parallel,
        quantize_activations,
        kv_cache_dtype,
        chunk,
        world,
        timeout,
        exact,
        inject,
        save_logits,
        reference,
        skip,
        trace_tokens,
        duration,
        link_max_bytes,
        devices,
    } = options;
    let before = vec![
        ("--backend", backend.to_string()),
        ("--timeout", format!("{} s", timeout.as_secs_f64())),
        ("--reduce-precision", reduce_precision.to_string()),
        ("--expert-parallel", expert_parallel.to_string()),
        ("--quantize-activations", quantize_activations.to_string()),
        ("--kv-cache-dtype", kv_cache_dtype.to_string()),
        ("--save-logits", save_logits.to_string()),
        ("--trace-tokens", trace_tokens.to_string()),
        ("--duration", given(duration.map(|time| format!("{} s", time.as_secs_f64())))),
        ("--link-max-bytes", given(*link_max_bytes)),
        ("--devices", format!("{devices:?}")),
    ];
    let digest =
        |text: &String| format!("digest {}", tpgate_base::digest::Digest::of(text.as_bytes()));
    let judged = vec![
        ("--prompt", given(prompt.as_ref().map(digest))),
        ("--chat", chat.to_string()),
        ("--max-new-tokens", given(*max_new_tokens)),
        ("--case", list(case)),
        ("--tier", given(*tier)),
        ("--share-gpu", share_gpu.to_string()),
        ("--precision", given(*precision)),
        ("--chunk", given(*chunk)),
        ("--world", given(*world)),
        ("--exact", exact.to_string()),
        ("--reference", format!("{reference:?}").to_lowercase()),
        ("--skip", list(skip)),
        ("--inject", given(inject.as_ref().map(|fault| &fault.spec))),
    ];
    (before, judged)
}

fn compare(peers: &Peers, own: Flags) -> Result<Vec<Difference>> {
    let values: Vec<String> = own.iter().map(|(_, value)| value.clone()).collect();
    let all = peers.all_gather("flags", &values)?;
    let difference = |(at, (flag, own)): (usize, (&'static str, String))| {
        let on_ranks = all.iter().map(|values| values.get(at).cloned().unwrap_or_default());
        let values = Vote::of(Rank::all(peers.world).zip(on_ranks)).groups;
        (values.len() > 1).then_some(Difference { flag, own, values })
    };
    Ok(own.into_iter().enumerate().filter_map(difference).collect())
}

/// Refuses the run if there is a difference.
pub fn refuse(differences: &[Difference]) -> Result<()> {
    let Some(Difference { flag, values, .. }) = differences.first() else { return Ok(()) };
    let describe = |(value, ranks): &(String, Vec<Rank>)| {
        format!("{} on {}", text::shorten(value, 60), text::ranks(ranks))
    };
    bail!(
        "the ranks were given different commands: {flag} is {}; give all of them the same one",
        values.iter().take(3).map(describe).collect::<Vec<_>>().join(", but ")
    )
}

/// Refuses ranks that could not work together. Returns the other differences, for which the run
/// must be refused unless the judge fails it and says more.
pub fn agree(peers: &Peers, command: RankCommand, options: &Options) -> Result<Vec<Difference>> {
    let (name, only) = match command {
        RankCommand::Run => ("`run`", None),
        RankCommand::Controls(only) => ("`controls`", only.map(|fault| &fault.spec)),
    };
    let (mut before, judged) = flags(options);
    before.splice(..0, [("the command", name.to_owned()), ("--inject", given(only))]);
    refuse(&compare(peers, before)?)?;
    compare(peers, judged)
}

#[cfg(test)]
mod tests {
    use tpgate_testing::assert_refused;

    use super::*;
    use crate::comm::threads;

    #[test]
    fn every_rank_names_the_first_flag_that_differs_and_who_has_which_value() {
        let refusals = threads::world(3, |transport| {
            let peers = Peers::new(transport);
            let chunk = given((peers.rank == Rank(1)).then_some(8));
            let same = ("--case", list(&[["a", "b"], ["b", "a"]][peers.rank.0 % 2]));
            assert!(compare(&peers, vec![same.clone()]).unwrap().is_empty());
            refuse(&compare(&peers, vec![same, ("--chunk", chunk)]).unwrap())
        });
        for refusal in refusals {
            assert_refused(refusal, &["--chunk is (unset) on ranks 0 and 2, but 8 on rank 1"]);
        }
    }
}
