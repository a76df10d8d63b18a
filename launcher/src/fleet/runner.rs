//! Builds and runs a fleet's jobs: one to start each host, those of the rounds, and those for NVLS.

use std::{collections::BTreeSet, path::Path};

use anyhow::{Result, bail};
use tpgate_base::{launch, text};
use tpgate_manifest::options::{BackendChoice, Options};

use super::{
    Args, GroupRun,
    cause::Slot,
    hosts::{self, Host},
    jobs::{self, Launch},
};
use crate::{large_messages, path_argument, supervise::Supervisor};

/// NCCL does not use NVLS among fewer GPUs, and the built-in model has no more heads.
const NVLS_RANKS: std::ops::RangeInclusive<usize> = 3..=32;

pub struct FleetRunner<'a> {
    pub args: &'a Args,
    pub flags: &'a [String],
    pub hosts: Vec<Host>,
    pub supervisor: Supervisor,
    /// The words in which the first job was turned down, if any was. That ends the fleet.
    pub refusal: Option<String>,
}

impl FleetRunner<'_> {
    fn options(&self) -> &Options {
        &self.args.cases.options
    }

    fn on_gpus(&self) -> bool {
        self.options().backend == BackendChoice::Cuda
    }

    fn plan(&self, name: String, slots: Vec<Slot>, arguments: Vec<String>) -> Result<Launch> {
        let hosts = Vec::from_iter(slots.iter().map(|slot| self.hosts[slot.host].name.clone()));
        let start = self.args.start.relaunch_argv(slots.len(), &hosts, &[])?;
        let argv = [start, vec!["run".to_owned()], arguments].concat();
        Ok(Launch { name, slots, argv, environment: None })
    }

    /// The flags that put a job on exactly these slots.
    fn placement(&self, slots: &[Slot]) -> Vec<String> {
        // Slots outnumber a host's GPUs only if they may share them.
        let gpu = |slot: &Slot| {
            slot.index.checked_rem(self.hosts[slot.host].gpus.len()).unwrap_or(slot.index)
        };
        let indices = Vec::from_iter(slots.iter().map(|slot| gpu(slot).to_string())).join(",");
        let mut flags = vec![format!("--world={}", slots.len()), large_messages(self.options())];
        flags.extend(self.on_gpus().then(|| format!("--devices={indices}")));
        flags
    }

    /// The shortest run of the built-in model. It has no repeats, for which NVLS would be turned off.
    fn one_token(&self, backend: BackendChoice) -> Vec<String> {
        let timeout = format!("--timeout={}", self.options().timeout.as_secs_f64());
        let prompt = ["--prompt=Hello", "--max-new-tokens=1"].map(str::to_owned);
        [format!("--backend={backend}"), timeout].into_iter().chain(prompt).collect()
    }

    /// It computes on the CPU, so that one bad GPU does not keep the host's others from being tested.
    pub fn start_jobs(&self) -> Result<Vec<Launch>> {
        let job = |host: usize| {
            let (name, slots) = (format!("start-{}", host + 1), vec![Slot { host, index: 0 }]);
            let launch = self.plan(name, slots, self.one_token(BackendChoice::Cpu))?;
            Ok(Launch { environment: self.on_gpus().then_some(launch::LIST_GPUS), ..launch })
        };
        (0..self.hosts.len()).map(job).collect()
    }

    pub fn round_jobs(&self, round: usize, groups: Vec<Vec<Slot>>) -> Result<Vec<Launch>> {
        let job = |(at, slots): (usize, Vec<Slot>)| {
            let paths =
                Vec::from_iter(self.args.cases.manifests.iter().map(|path| path_argument(path)));
            let arguments = [paths, self.flags.to_vec(), self.placement(&slots)].concat();
            self.plan(format!("round-{}.{}", round + 1, at + 1), slots, arguments)
        };
        groups.into_iter().enumerate().map(job).collect()
    }

    /// Returns the jobs that count, which those do not that were cut short or turned down.
    fn run(&mut self, folder: &Path, round: usize, jobs: Vec<Launch>) -> Result<Vec<GroupRun>> {
        let ended = jobs::run_all(folder, &jobs, &self.supervisor)?;
        let mut runs = Vec::new();
        for (Launch { name, slots, .. }, ended) in jobs.into_iter().zip(ended) {
            match ended {
                Some(Err(why)) if jobs::is_refusal(&why) => {
                    self.refusal.get_or_insert(format!("{name}: {why}"));
                }
                Some(ended) => runs.push(GroupRun { round, name, slots, ended, objection: None }),
                None => {}
            }
        }
        Ok(runs)
    }

    /// Starts one rank on each host and counts its GPUs, and returns the jobs that failed. A launcher
    /// gives up on a whole job if one of its hosts is dead, and so would name none.
    pub fn start(&mut self, folder: &Path) -> Result<Vec<GroupRun>> {
        let mut runs = self.run(folder, 0, self.start_jobs()?)?;
        for run in runs.iter_mut().filter(|run| run.passed()) {
            let facts = run.ended.iter().flat_map(|it| &it.ranks).map(|rank| &rank.facts);
            let listed = facts.filter_map(|facts| facts.get(launch::GPUS_FACT)).next();
            let share_gpu = self.options().share_gpu;
            match listed.map(|it| launch::parse_gpus(it)) {
                _ if !self.on_gpus() => {}
                Some(Ok(gpus)) => {
                    if let Err(why) = self.hosts[run.slots[0].host].count(gpus, share_gpu) {
                        self.refusal.get_or_insert(why.to_string());
                    }
                }
                Some(Err(why)) => run.ended = Err(format!("--backend cuda needs a GPU: {why}")),
                None => run.ended = Err("its tpgate is too old to list its GPUs".to_owned()),
            }
        }
        runs.retain(|run| !run.passed());
        if runs.len() == self.hosts.len() && !runs.iter().any(GroupRun::has_started) {
            let words = runs[0].ended.as_ref().err().cloned();
            let words = words.unwrap_or_else(|| jobs::first_words(folder, &runs[0].name));
            bail!("no host can run a job; for {}: {words}", self.hosts[0].bare_name());
        }
        Ok(runs)
    }

    pub fn round(
        &mut self,
        folder: &Path,
        round: usize,
        groups: Vec<Vec<Slot>>,
    ) -> Result<Vec<GroupRun>> {
        text::print(&format!("round {}: {} jobs", round + 1, groups.len()));
        let (count, jobs) = (groups.len(), self.round_jobs(round, groups)?);
        let runs = self.run(folder, round, jobs)?;
        // What every job refuses in the same words is a mistake in the command, and no host's fault.
        let errors = BTreeSet::from_iter(runs.iter().map(|run| run.ended.as_ref().err()));
        if let ([Some(error)], 0) = (&Vec::from_iter(errors)[..], round)
            && runs.len() == count
            && !error.starts_with("rank")
        {
            self.refusal = Some(error.to_string());
            return Ok(Vec::new());
        }
        Ok(runs)
    }

    /// Runs all the GPUs of each of these hosts together, with NVLS left as NCCL has it. The other
    /// jobs may be too small for it, or turn it off.
    pub fn nvls_round(
        &mut self,
        folder: &Path,
        round: usize,
        sound: impl Iterator<Item = usize>,
    ) -> Result<Vec<GroupRun>> {
        let is_chosen = std::env::var_os("NCCL_NVLS_ENABLE").is_some();
        let job = |host: usize| {
            let most = self.hosts[host].gpus.len().min(*NVLS_RANKS.end());
            let slots = Vec::from_iter(hosts::slots(&self.hosts, host).take(most));
            let arguments = [self.one_token(BackendChoice::Cuda), self.placement(&slots)].concat();
            let is_due = NVLS_RANKS.contains(&slots.len()) && !is_chosen;
            is_due.then(|| self.plan(format!("nvls-{}", host + 1), slots, arguments))
        };
        let jobs = sound.filter_map(job).collect::<Result<Vec<_>>>()?;
        if !jobs.is_empty() {
            text::print(&format!("round {}, with NVLS: {} jobs", round + 1, jobs.len()));
        }
        self.run(folder, round, jobs)
    }

    /// Why the fleet must end before it is done, if it must.
    pub fn stop_reason(&self) -> Option<String> {
        let signal = self.supervisor.signal().map(|signal| {
            format!("the fleet was ended by {signal}, and the jobs that it cut short do not count")
        });
        signal.or(self.refusal.as_ref().map(|why| format!("the fleet could not go on: {why}")))
    }
}
