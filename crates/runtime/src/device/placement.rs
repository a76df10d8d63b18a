//! Assigns a GPU to each rank, given the GPUs that every rank can see. Every rank computes the same
//! assignment.

use std::collections::HashMap;

use anyhow::{Result, bail};
use tpgate_base::{ids::Rank, launch, text, vote::Vote};
use tpgate_kernels::cuda::VisibleGpus;
use tpgate_manifest::options::BackendChoice;

#[derive(Debug, PartialEq)]
pub struct GpuAssignment {
    /// The GPU's CUDA ordinal in the rank's own process.
    pub ordinal: usize,
    pub uuid: String,
    /// How many earlier ranks took the same GPU.
    pub earlier_ranks: usize,
}

#[derive(Debug, PartialEq)]
pub enum Placement {
    /// All ranks run on the CPU, for the reason given.
    Cpu(String),
    Cuda(Vec<GpuAssignment>),
    /// Some ranks have a GPU. Each of the others has the reason why it does not.
    Uneven(Vec<Result<GpuAssignment, String>>),
}

/// Which GPUs the ranks ask for.
#[derive(Clone, Copy, Default)]
pub struct Preference<'a> {
    /// Each rank's CUDA ordinal, or nothing.
    pub ordinals: &'a [usize],
    /// Whether each rank takes the GPU after the one that it would have had.
    pub rotates: bool,
}

/// Each rank in turn takes the least used GPU that it sees. UUIDs are unique across hosts, so this
/// works whether a rank sees all of its host's GPUs, some of them, or only one. A rank that
/// has an entry in `ordinals` takes that GPU.
fn assign_gpus(gpus: &[VisibleGpus], preference: Preference) -> Vec<Result<GpuAssignment, String>> {
    let Preference { ordinals, rotates } = preference;
    let mut taken = HashMap::<String, usize>::new();
    let mut assign = |uuids: &[String], wanted: Option<&usize>| {
        let assignment = (0..uuids.len())
            .filter(|ordinal| wanted.is_none_or(|wanted| wanted == ordinal))
            .map(|ordinal| (ordinal + usize::from(rotates)) % uuids.len())
            .map(|ordinal| GpuAssignment {
                ordinal,
                uuid: uuids[ordinal].clone(),
                earlier_ranks: taken.get(&uuids[ordinal]).copied().unwrap_or(0),
            })
            .min_by_key(|assignment| assignment.earlier_ranks)
            .ok_or_else(|| match wanted {
                Some(&index) => launch::no_such_gpu(uuids.len(), index),
                None => "the driver shows no GPU".to_owned(),
            })?;
        taken.insert(assignment.uuid.clone(), assignment.earlier_ranks + 1);
        Ok(assignment)
    };
    let each = gpus.iter().enumerate().map(|(rank, gpus)| match gpus {
        VisibleGpus::Seen(uuids) => assign(uuids, ordinals.get(rank)),
        VisibleGpus::Absent(why) | VisibleGpus::Broken(why) => Err(why.clone()),
    });
    each.collect()
}

/// Whether a rank can see the GPUs of the other ranks on its host.
pub fn sees_its_peers(
    Rank(rank): Rank,
    gpus: &[VisibleGpus],
    hosts: &[String],
    assignments: &[GpuAssignment],
) -> bool {
    let mut peers = hosts.iter().zip(assignments).filter(|(host, _)| **host == hosts[rank]);
    peers.all(|(_, peer)| matches!(&gpus[rank], VisibleGpus::Seen(all) if all.contains(&peer.uuid)))
}

/// Returns the error of the lowest rank that failed. It names the ranks that had that error, unless
/// all did.
pub fn first_failure<T>(outcomes: &[Result<T, String>]) -> Option<String> {
    let errors = Rank::all(outcomes.len())
        .zip(outcomes)
        .filter_map(|(rank, it)| Some((rank, it.as_ref().err()?)));
    let vote = Vote::of(errors);
    let (first, ranks) = vote.of_lowest_rank()?;
    Some(match ranks.len() == outcomes.len() {
        true => first.to_string(),
        false => format!("on {}, {first}", text::ranks(ranks)),
    })
}

/// Chooses the back end and the GPUs. `auto` falls back to the CPU only when nothing suggests that
/// a GPU has died.
pub fn place(
    gpus: &[VisibleGpus],
    preference: Preference,
    backend: BackendChoice,
    share_gpu: bool,
) -> Result<Placement> {
    let assignments = assign_gpus(gpus, preference);
    match first_failure(&assignments) {
        Some(why) if backend == BackendChoice::Cuda => bail!("--backend cuda needs a GPU: {why}"),
        Some(why) if gpus.iter().all(|gpus| matches!(gpus, VisibleGpus::Absent(_))) => {
            return Ok(Placement::Cpu(why));
        }
        Some(why) if assignments.iter().all(Result::is_err) => {
            bail!("no GPU works: {why}; to do without one, pass --backend cpu")
        }
        _ => {}
    }
    let distinct_gpus =
        assignments.iter().flatten().filter(|assignment| assignment.earlier_ranks == 0).count();
    if assignments.iter().all(Result::is_ok) {
        if distinct_gpus == assignments.len() || share_gpu || backend == BackendChoice::Cuda {
            return Ok(Placement::Cuda(assignments.into_iter().flatten().collect()));
        }
        if distinct_gpus == 1
            && gpus.iter().all(|gpus| matches!(gpus, VisibleGpus::Seen(all) if all.len() == 1))
        {
            let why =
                format!("{} ranks see one GPU; --share-gpu puts them all on it", assignments.len());
            return Ok(Placement::Cpu(why));
        }
    }
    let unshared = |assignment: GpuAssignment| match assignment.earlier_ranks == 0 || share_gpu {
        true => Ok(assignment),
        false => {
            Err("earlier ranks took every GPU that it sees; --share-gpu would share them".into())
        }
    };
    Ok(Placement::Uneven(
        assignments.into_iter().map(|assignment| assignment.and_then(unshared)).collect(),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `ranks` has a word for each rank, with a letter for each GPU that the rank sees. `-` means
    /// no driver, and `!` means a broken GPU.
    fn placed(ranks: &str, backend: BackendChoice, share_gpu: bool) -> String {
        let gpus = ranks.split(' ').map(|word| match word {
            "-" => VisibleGpus::Absent("no driver".into()),
            "!" => VisibleGpus::Broken("ECC".into()),
            _ => VisibleGpus::Seen(word.chars().map(String::from).collect()),
        });
        let name =
            |assignment: &GpuAssignment| format!("{}{}", assignment.uuid, assignment.ordinal);
        match place(&gpus.collect::<Vec<_>>(), Preference::default(), backend, share_gpu) {
            Ok(Placement::Cpu(_)) => "cpu".into(),
            Ok(Placement::Cuda(assignments)) => assignments.iter().map(name).collect(),
            Ok(Placement::Uneven(assignments)) => assignments
                .iter()
                .map(|assignment| assignment.as_ref().map_or("-".into(), name))
                .collect(),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn each_rank_gets_its_own_gpu_however_the_launcher_shows_them() {
        assert_eq!(placed("abc abc abc", BackendChoice::Auto, false), "a0b1c2");
        assert_eq!(placed("ab cd ab cd", BackendChoice::Auto, false), "a0c0b1d1");
        assert_eq!(placed("c a b", BackendChoice::Auto, false), "c0a0b0");
        assert_eq!(placed("ab ba", BackendChoice::Auto, false), "a0b0");
        assert_eq!(placed("ab ab ab ab", BackendChoice::Auto, true), "a0b1a0b1");
    }

    #[test]
    fn auto_takes_the_cpu_only_where_no_gpu_can_have_died() {
        assert_eq!(placed("- -", BackendChoice::Auto, false), "cpu");
        assert_eq!(placed("a a a", BackendChoice::Auto, false), "cpu");
        assert_eq!(placed("a - b", BackendChoice::Auto, false), "a0-b0");
        assert_eq!(placed("a - a", BackendChoice::Auto, true), "a0-a0");
        assert_eq!(placed("abc abc abc abc", BackendChoice::Auto, false), "a0b1c2-");
        assert!(placed("! !", BackendChoice::Auto, false).starts_with("no GPU works: ECC"));
    }

    #[test]
    fn a_rank_that_is_given_a_gpu_takes_no_other() {
        let gpus = [(); 2].map(|()| VisibleGpus::Seen(vec!["a".into(), "b".into(), "c".into()]));
        let uuids = |ordinals, rotates| -> String {
            let assigned = assign_gpus(&gpus, Preference { ordinals, rotates });
            assigned.into_iter().map(|it| it.map_or("-".into(), |it| it.uuid)).collect()
        };
        assert_eq!([uuids(&[2, 0], false), uuids(&[3, 1], false)], ["ca", "-b"]);
        assert_eq!([uuids(&[2, 0], true), uuids(&[], true)], ["ab", "bc"]);
    }

    #[test]
    fn cuda_never_falls_back() {
        assert_eq!(placed("a a", BackendChoice::Cuda, false), "a0a0");
        assert!(
            placed("a - b -", BackendChoice::Cuda, false).ends_with("on ranks 1 and 3, no driver")
        );
    }
}
