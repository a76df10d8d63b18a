//! Runs each job with several of NCCL's algorithms and protocols, and says which a failure follows.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::night::{Entry, State};

/// The values of `NCCL_ALGO` and `NCCL_PROTO`. One that is absent is left to the environment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NcclSetting {
    algo: Option<String>,
    proto: Option<String>,
}

pub const ALGOS: [&str; 6] = ["Ring", "Tree", "CollnetDirect", "CollnetChain", "NVLS", "NVLSTree"];
pub const PROTOS: [&str; 3] = ["Simple", "LL", "LL128"];

impl NcclSetting {
    /// Every pair of the two. With no values, that is one setting which sets nothing.
    pub fn all(algos: &[String], protos: &[String]) -> Vec<Self> {
        let values = |given: &[String], known: &[&str]| -> Vec<Option<String>> {
            let is_given = |name: &&&str| given.iter().any(|it| it.eq_ignore_ascii_case(name));
            let named = known.iter().filter(is_given).map(|name| Some(name.to_string()));
            named.chain(given.is_empty().then_some(None)).collect()
        };
        let with_algo = |algo: Option<String>| {
            values(protos, &PROTOS).into_iter().map(move |proto| Self { algo: algo.clone(), proto })
        };
        values(algos, &ALGOS).into_iter().flat_map(with_algo).collect()
    }

    pub fn variables(&self) -> Vec<(&'static str, String)> {
        let both = [("NCCL_ALGO", &self.algo), ("NCCL_PROTO", &self.proto)];
        both.into_iter().filter_map(|(name, value)| Some((name, value.clone()?))).collect()
    }

    fn assignments(&self) -> Vec<String> {
        self.variables().iter().map(|(name, value)| format!("{name}={value}")).collect()
    }
}

/// Which settings the failure of a swept job follows. `jobs` are all those of the night.
pub fn follows(failed: &Entry, jobs: &[Entry]) -> Option<String> {
    let own = failed.nccl.assignments();
    let same_job = |job: &&Entry| {
        (&job.manifest, job.world, job.precision)
            == (&failed.manifest, failed.world, failed.precision)
    };
    let settings = |state| {
        let jobs = jobs.iter().filter(same_job).filter(|job| job.state == state);
        Vec::from_iter(jobs.map(|job| job.nccl.assignments()))
    };
    let (passes, failures) = (settings(State::Pass), settings(State::Fail));
    if failed.state != State::Fail || own.is_empty() || passes.len() + failures.len() < 2 {
        return None;
    }
    if passes.is_empty() {
        return Some("follows no NCCL setting, since it fails with each".to_owned());
    }
    let passed = BTreeSet::from_iter(passes.iter().flatten());
    let alone = Vec::from_iter(own.iter().filter(|it| !passed.contains(it)).cloned());
    let settings = if alone.is_empty() { own.join(" with ") } else { alone.join(" or ") };
    Some(format!("follows {settings}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `states` has a letter for each of Ring with Simple and LL, and then Tree with those.
    fn said(states: &str) -> Option<String> {
        let settings =
            NcclSetting::all(&["tree".into(), "Ring".into()], &["LL".into(), "Simple".into()]);
        let job = |(nccl, state)| Entry {
            nccl,
            state: if state == 'F' { State::Fail } else { State::Pass },
            ..Entry::default()
        };
        let jobs = Vec::from_iter(settings.into_iter().zip(states.chars()).map(job));
        follows(&jobs[3], &jobs)
    }

    #[test]
    fn a_failure_follows_the_setting_with_which_nothing_passed() {
        assert_eq!(said("PPFF").unwrap(), "follows NCCL_ALGO=Tree");
        assert_eq!(said("PFPF").unwrap(), "follows NCCL_PROTO=LL");
        assert_eq!(said("PPPF").unwrap(), "follows NCCL_ALGO=Tree with NCCL_PROTO=LL");
        assert!(said("FFFF").unwrap().starts_with("follows no NCCL setting"));
        assert_eq!(said("FPPP"), None);
    }
}
