//! Which GPU each rank takes, from what all ranks see. Every rank works out the same answer.

use std::collections::HashMap;

use anyhow::{Result, bail};
use tpgate_base::{ids::Rank, text, vote::Vote};
use tpgate_kernels::cuda::VisibleGpus;
use tpgate_manifest::options::BackendChoice;

#[derive(Debug, PartialEq)]
pub struct GpuAssignment {
    /// CUDA's number for the GPU, in the rank's own process.
    pub ordinal: usize,
    pub uuid: String,
    /// How many earlier ranks took the same GPU.
    pub earlier: usize,
}

#[derive(Debug, PartialEq)]
pub enum Placement {
    /// With the reason.
    Cpu(String),
    Cuda(Vec<GpuAssignment>),
    /// Some ranks have a GPU. The others have the reason why they do not.
    Uneven(Vec<Result<GpuAssignment, String>>),
}

/// Each rank in turn takes the least used GPU that it sees. UUIDs are unique across hosts, so this
/// serves ranks that see all of a host's GPUs, some of them, or one each.
fn seats(gpus: &[VisibleGpus]) -> Vec<Result<GpuAssignment, String>> {
    let mut taken = HashMap::<String, usize>::new();
    let mut seat = |uuids: &[String]| {
        let each = uuids.iter().enumerate().map(|(ordinal, uuid)| GpuAssignment {
            ordinal,
            uuid: uuid.clone(),
            earlier: taken.get(uuid).copied().unwrap_or(0),
        });
        let seat = each.min_by_key(|seat| seat.earlier).ok_or("the driver shows no GPU")?;
        taken.insert(seat.uuid.clone(), seat.earlier + 1);
        Ok(seat)
    };
    let each = gpus.iter().map(|gpus| match gpus {
        VisibleGpus::Seen(uuids) => seat(uuids),
        VisibleGpus::Absent(why) | VisibleGpus::Broken(why) => Err(why.clone()),
    });
    each.collect()
}

/// The first failure, with the ranks that had it.
pub fn complaint<T>(outcomes: &[Result<T, String>]) -> Option<String> {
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

/// `auto` takes the CPU only where nothing suggests that a card has died.
pub fn place(gpus: &[VisibleGpus], backend: BackendChoice, share_gpu: bool) -> Result<Placement> {
    let seats = seats(gpus);
    match complaint(&seats) {
        Some(why) if backend == BackendChoice::Cuda => bail!("--backend cuda needs a GPU: {why}"),
        Some(why) if gpus.iter().all(|gpus| matches!(gpus, VisibleGpus::Absent(_))) => {
            return Ok(Placement::Cpu(why));
        }
        Some(why) if seats.iter().all(Result::is_err) => {
            bail!("no GPU works: {why}; to do without one, pass --backend cpu")
        }
        _ => {}
    }
    let own = seats.iter().flatten().filter(|seat| seat.earlier == 0).count();
    if seats.iter().all(Result::is_ok) {
        if own == seats.len() || share_gpu || backend == BackendChoice::Cuda {
            return Ok(Placement::Cuda(seats.into_iter().flatten().collect()));
        }
        if own == 1
            && gpus.iter().all(|gpus| matches!(gpus, VisibleGpus::Seen(all) if all.len() == 1))
        {
            let why = format!("{} ranks see one GPU; --share-gpu puts them all on it", seats.len());
            return Ok(Placement::Cpu(why));
        }
    }
    let unshared = |seat: GpuAssignment| match seat.earlier == 0 || share_gpu {
        true => Ok(seat),
        false => {
            Err("earlier ranks took every GPU that it sees; --share-gpu would share them".into())
        }
    };
    Ok(Placement::Uneven(seats.into_iter().map(|seat| seat.and_then(unshared)).collect()))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A word for each rank, with a letter for each GPU that it sees. `-` is none, `!` a fault.
    fn placed(ranks: &str, backend: BackendChoice, share_gpu: bool) -> String {
        let gpus = ranks.split(' ').map(|word| match word {
            "-" => VisibleGpus::Absent("no driver".into()),
            "!" => VisibleGpus::Broken("ECC".into()),
            _ => VisibleGpus::Seen(word.chars().map(String::from).collect()),
        });
        let name = |seat: &GpuAssignment| format!("{}{}", seat.uuid, seat.ordinal);
        match place(&gpus.collect::<Vec<_>>(), backend, share_gpu) {
            Ok(Placement::Cpu(_)) => "cpu".into(),
            Ok(Placement::Cuda(seats)) => seats.iter().map(name).collect(),
            Ok(Placement::Uneven(seats)) => {
                seats.iter().map(|seat| seat.as_ref().map_or("-".into(), name)).collect()
            }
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
    fn auto_takes_the_cpu_only_where_no_card_can_have_died() {
        assert_eq!(placed("- -", BackendChoice::Auto, false), "cpu");
        assert_eq!(placed("a a a", BackendChoice::Auto, false), "cpu");
        assert_eq!(placed("a - b", BackendChoice::Auto, false), "a0-b0");
        assert_eq!(placed("a - a", BackendChoice::Auto, true), "a0-a0");
        assert_eq!(placed("abc abc abc abc", BackendChoice::Auto, false), "a0b1c2-");
        assert!(placed("! !", BackendChoice::Auto, false).starts_with("no GPU works: ECC"));
    }

    #[test]
    fn cuda_never_falls_back() {
        assert_eq!(placed("a a", BackendChoice::Cuda, false), "a0a0");
        assert!(
            placed("a - b -", BackendChoice::Cuda, false).ends_with("on ranks 1 and 3, no driver")
        );
    }
}
