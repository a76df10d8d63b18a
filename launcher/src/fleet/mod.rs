//! `tpgate-launch fleet`, which runs groups of slots side by side, and regroups them until each failure
//! is put down to a device, a host, a link or the software.

mod analysis;
mod cause;
mod conclusion;
mod drain;
mod jobs;
mod report;
mod schedule;
#[cfg(test)]
mod simulation;
mod slow;
mod vote;

use std::{collections::BTreeSet, env, path::Path};

use anyhow::{Context, Result, bail, ensure};
use tpgate_base::{exit::Exit, files, ids::MAX_RANKS, text};
use tpgate_judge::verdict::Outcome;
use tpgate_manifest::options::{BackendChoice, Cases, count};

use self::{
    analysis::Analysis,
    cause::{Slot, Trial},
    jobs::{Ended, Launch},
    report::Report,
};
use super::{
    command::{LaunchArgs, Launcher},
    hostfile::Hosts,
    supervise::Supervisor,
};

/// The hostfile of the cleared hosts.
const CLEARED: &str = "cleared.hosts";
const MAX_GROUP: usize = 64;

#[derive(clap::Args)]
#[command(mut_arg("out", |flag| flag.help("The folder for the reports and each job's run folder [default: fleets/<time>]")))]
#[command(mut_arg("link_max_bytes", |flag| flag.help("The largest message of each job's link check [default: 256MiB with --backend cuda, else 128MiB]")))]
#[command(mut_arg("world", |flag| flag.hide(true)), mut_arg("devices", |flag| flag.hide(true)))]
pub struct Args {
    /// The number of ranks in one job [default: the manifests' own, else half the slots, from 2 to 4]
    #[arg(long, value_name = "N", value_parser = count(MAX_GROUP))]
    group: Option<usize>,
    #[command(flatten)]
    cases: Cases,
    #[command(flatten)]
    pub start: LaunchArgs,
}

/// One job that has ended.
struct GroupRun {
    round: usize,
    /// The name of its run folder.
    name: String,
    /// In rank order.
    slots: Vec<Slot>,
    ended: Ended,
}

impl GroupRun {
    fn trial(&self, outvoted: bool) -> Trial {
        let verdict = self.ended.as_ref().ok();
        let passed = verdict.is_some_and(|verdict| verdict.verdict == Outcome::Pass) && !outvoted;
        let blamed = verdict.iter().flat_map(|verdict| &verdict.blamed_ranks).map(|rank| rank.0);
        let mut blamed = Vec::from_iter(blamed.filter(|rank| *rank < self.slots.len()));
        if blamed.len() == self.slots.len() {
            blamed.clear();
        }
        Trial { slots: self.slots.clone(), passed, blamed, outvoted }
    }
}

/// The hosts of `--hostfile` or `--hosts`, or else of the Slurm allocation, with a slot for each GPU.
fn hosts(start: &LaunchArgs) -> Result<Hosts> {
    let given = start.hosts()?;
    if given.slots().is_some() {
        return Ok(given);
    }
    let nodes = env::var("SLURM_JOB_NODELIST").ok();
    let nodes =
        nodes.context("name the hosts with --hostfile, or run this inside a Slurm allocation")?;
    let counts = ["SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE", "SLURM_TASKS_PER_NODE"];
    let counts = counts.iter().find_map(|name| env::var(name).ok().filter(|value| value != "0"));
    // A count of GPUs may follow their type, as in `h100:8`.
    let counts = counts.as_deref().and_then(|it| it.rsplit(':').next()).unwrap_or("1");
    Hosts::of_allocation(&nodes, counts).context("the Slurm allocation")
}

fn group_size(args: &Args, slots: usize) -> Result<usize> {
    let Cases { manifests, options } = &args.cases;
    // A mistake in a manifest is found here, and not by every job.
    let manifests =
        if manifests.is_empty() { Vec::new() } else { tpgate_manifest::load_all(manifests)? };
    let asked = manifests
        .iter()
        .filter_map(|manifest| manifest.tensor_parallel_size)
        .max()
        .filter(|it| *it > 1);
    let group = args.group.or(options.world).or(asked).unwrap_or((slots / 2).clamp(2, 4));
    ensure!(
        (2..=MAX_GROUP.min(slots)).contains(&group),
        "a group of {group} does not fit: it must have from 2 to {MAX_GROUP} ranks, and the hosts have {slots} \
         slots in all; change --group, or add hosts"
    );
    Ok(group)
}

struct FleetRunner<'a> {
    args: &'a Args,
    flags: &'a [String],
    hosts: &'a [(String, usize)],
    supervisor: Supervisor,
}

impl FleetRunner<'_> {
    fn launcher(&self, slots: &[Slot]) -> Result<Vec<String>> {
        let hosts = Vec::from_iter(slots.iter().map(|slot| self.hosts[slot.host].0.clone()));
        let mut argv = self.args.start.relaunch_argv(slots.len(), &hosts, &[])?;
        // Without this, Slurm makes a step wait until the others have left its nodes.
        argv.extend(
            (self.args.start.launcher() == Launcher::Slurm)
                .then(|| "--launcher-arg=--overlap".to_owned()),
        );
        argv.push("run".to_owned());
        Ok(argv)
    }

    fn job(&self, slots: &[Slot]) -> Result<Vec<String>> {
        let (Cases { manifests, options }, mut argv) = (&self.args.cases, self.launcher(slots)?);
        argv.extend(
            manifests
                .iter()
                .map(|path| super::path_argument(path))
                .chain(self.flags.iter().cloned()),
        );
        argv.extend([format!("--world={}", slots.len()), super::large_messages(options)]);
        if options.backend != BackendChoice::Cpu && !options.share_gpu {
            let indices = Vec::from_iter(slots.iter().map(|slot| slot.index.to_string()));
            argv.push(format!("--devices={}", indices.join(",")));
        }
        Ok(argv)
    }

    fn run(
        &self,
        folder: &Path,
        round: usize,
        jobs: Vec<(Launch, Vec<Slot>)>,
    ) -> Result<Vec<GroupRun>> {
        let (launches, groups): (Vec<_>, Vec<_>) = jobs.into_iter().unzip();
        let ended = jobs::run_all(folder, &launches, &self.supervisor)?;
        let run = |((launch, slots), ended): ((Launch, _), _)| GroupRun {
            round,
            name: launch.name,
            slots,
            ended,
        };
        let runs = launches.into_iter().zip(groups).zip(ended).map(run);
        Ok(runs.filter(|_| self.supervisor.signal().is_none()).collect())
    }

    /// Starts one rank on each host, and returns the jobs whose rank never reported. A launcher gives up
    /// on a whole job if one of its hosts is dead, and so would name none.
    fn unreachable(&self, folder: &Path) -> Result<Vec<GroupRun>> {
        let timeout = format!("--timeout={}", self.args.cases.options.timeout.as_secs_f64());
        let probe = |host: usize| {
            let slots = vec![Slot { host, index: 0 }];
            let mut argv = self.launcher(&slots)?;
            argv.extend(
                ["--backend=cpu", "--prompt=Hello", "--max-new-tokens=1", &timeout]
                    .map(str::to_owned),
            );
            Ok((Launch { name: format!("start-{}", host + 1), argv }, slots))
        };
        let mut runs =
            self.run(folder, 0, (0..self.hosts.len()).map(probe).collect::<Result<_>>()?)?;
        runs.retain(|run| run.ended.as_ref().is_ok_and(|verdict| verdict.ranks.is_empty()));
        Ok(runs)
    }

    fn round(&self, folder: &Path, round: usize, groups: Vec<Vec<Slot>>) -> Result<Vec<GroupRun>> {
        let job = |(at, slots): (usize, Vec<Slot>)| {
            Ok((
                Launch { name: format!("round-{}.{}", round + 1, at + 1), argv: self.job(&slots)? },
                slots,
            ))
        };
        text::print(&format!("round {}: {} jobs", round + 1, groups.len()));
        let runs = self.run(
            folder,
            round,
            groups.into_iter().enumerate().map(job).collect::<Result<_>>()?,
        )?;
        // What every job refuses in the same words is a mistake in the command, and no host's fault.
        let errors = BTreeSet::from_iter(runs.iter().map(|run| run.ended.as_ref().err()));
        if let ([Some(error)], 0) = (&Vec::from_iter(errors)[..], round)
            && !error.starts_with("rank")
        {
            bail!("{error}");
        }
        Ok(runs)
    }
}

pub fn run(args: &Args, flags: &[String]) -> Result<Exit> {
    let (options, hosts) = (&args.cases.options, hosts(&args.start)?);
    ensure!(options.devices.is_empty(), "a fleet gives each slot its own GPU; leave out --devices");
    let (hosts, total) = (hosts.list(), hosts.list().iter().map(|(_, slots)| slots).sum::<usize>());
    ensure!(total <= MAX_RANKS, "the hosts have {total} slots, and the limit is {MAX_RANKS}");
    let of_host = |host: usize| (0..hosts[host].1).map(move |index| Slot { host, index });
    let mut slots = Vec::from_iter((0..hosts.len()).flat_map(of_host));
    let group = group_size(args, total)?;
    let runner = FleetRunner { args, flags, hosts, supervisor: Supervisor::new()? };
    // This fails now if the launcher or the program is missing.
    args.start.argv(group, &[], &[])?;
    if args.start.dry_run {
        for group in schedule::next_round(&Analysis::new(&slots, group, &[]), 0) {
            text::print(&text::shell_line(runner.job(&group)?));
        }
        return Ok(Exit::Passed);
    }

    let claimed = tpgate_evidence::folder::create(options.out.as_deref(), "fleets")?;
    let folder = claimed.path.clone();
    // The jobs of a fleet that ended without a verdict would be taken for this one's.
    ensure!(
        !folder.join("start-1.log").exists(),
        "{}: holds an earlier fleet; choose another --out",
        folder.display()
    );
    text::print(&format!("fleet: {total} slots on {} hosts, in groups of {group}", hosts.len()));
    let unreachable = runner.unreachable(&folder)?;
    slots.retain(|slot| unreachable.iter().all(|run| run.slots[0].host != slot.host));
    let (group, mut runs) = (group.min(slots.len()).max(1), Vec::<GroupRun>::new());
    for round in 0.. {
        let objections = vote::objections(&runs, options.exact);
        let trials =
            Vec::from_iter(runs.iter().zip(&objections).map(|(run, it)| run.trial(it.is_some())));
        let (analysis, signal) =
            (Analysis::new(&slots, group, &trials), runner.supervisor.signal());
        let groups = schedule::next_round(&analysis, round);
        if !groups.is_empty() && signal.is_none() {
            runs.extend(runner.round(&folder, round, groups)?);
            continue;
        }
        let report = Report {
            hosts,
            runs: &runs,
            objections: &objections,
            analysis: &analysis,
            unreachable: &unreachable,
        };
        let (verdict, cleared) = report.verdict(signal);
        verdict.fleet.iter().for_each(|fleet| {
            text::print(&report::render(&verdict, fleet, &folder.to_string_lossy()))
        });
        files::write_atomic(&folder.join(CLEARED), cleared.as_bytes())?;
        tpgate_judge::report::publish(&folder, &verdict)?;
        return Ok(Exit::of(verdict.verdict == Outcome::Pass));
    }
    unreachable!("the schedule has a last round")
}
