//! `tpgate-launch fleet`, which runs groups of slots side by side, and regroups them until each failure
//! is put down to a device, a host, a link or the software.

mod analysis;
mod cause;
mod conclusion;
mod drain;
mod findings;
mod hosts;
mod jobs;
mod report;
mod runner;
mod schedule;
pub mod served;
#[cfg(test)]
mod simulation;
mod slow;
mod vote;

use std::path::Path;

use anyhow::{Result, bail, ensure};
use tpgate_base::{exit::Exit, files, ids::MAX_RANKS, text};
use tpgate_evidence::folder::{self, Claimed};
use tpgate_judge::verdict::{Outcome, Verdict};
use tpgate_manifest::options::{BackendChoice, Cases, Options, count};

use self::{
    analysis::Analysis,
    cause::{Slot, Trial},
    hosts::Host,
    jobs::Ended,
    report::Report,
    runner::FleetRunner,
};
use super::{command::LaunchArgs, serve::ServeArgs, slurm, supervise::Supervisor};

/// The hostfile of the cleared hosts.
const CLEARED: &str = "cleared.hosts";
const MAX_GROUP: usize = 64;

#[derive(clap::Args)]
#[command(mut_arg("out", |flag| flag.help("The folder for the reports and each job's run folder [default: fleets/<time>]")))]
#[command(mut_arg("link_max_bytes", |flag| flag.help("The largest message of each job's link check [default: 256MiB with --backend cuda, else 128MiB]")))]
#[command(mut_arg("backend", |flag| flag.help("What to compute on; cpu or cuda must be named, unless there is --serve").hide_default_value(true)))]
#[command(mut_arg("skip", |flag| flag.hide(true)))]
#[command(mut_arg("world", |flag| flag.help("With --serve, the server's tensor-parallel size")), mut_arg("devices", |flag| flag.hide(true)))]
pub struct Args {
    /// The number of ranks in one job [default: the manifests' own, else half the slots, from 2 to 4]
    #[arg(long, value_name = "N", value_parser = count(MAX_GROUP), conflicts_with = "commands")]
    group: Option<usize>,
    #[command(flatten)]
    cases: Cases,
    #[command(flatten)]
    pub serve: ServeArgs,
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
    /// Why its pass does not count, if the other jobs outvote it.
    objection: Option<String>,
}

impl GroupRun {
    /// Its verdict, if it passed its own checks.
    fn own_pass(&self) -> Option<&Verdict> {
        self.ended.as_ref().ok().filter(|verdict| verdict.verdict == Outcome::Pass)
    }

    fn passed(&self) -> bool {
        self.own_pass().is_some() && self.objection.is_none()
    }

    /// Whether any of its ranks reported.
    fn has_started(&self) -> bool {
        self.ended.as_ref().is_ok_and(|verdict| !verdict.ranks.is_empty())
    }

    fn trial(&self) -> Trial {
        let (passed, outvoted) = (self.passed(), self.objection.is_some());
        let blamed = self.ended.iter().flat_map(|verdict| &verdict.blamed_ranks).map(|rank| rank.0);
        let mut blamed = Vec::from_iter(blamed.filter(|rank| *rank < self.slots.len()));
        if blamed.len() == self.slots.len() {
            blamed.clear();
        }
        Trial { slots: self.slots.clone(), passed, blamed, outvoted }
    }
}

/// The size that `--group` or the manifests ask for.
fn asked_group(args: &Args) -> Result<Option<usize>> {
    let Cases { manifests, options } = &args.cases;
    // A mistake in a manifest is found here, and not by every job.
    let manifests =
        if manifests.is_empty() { Vec::new() } else { tpgate_manifest::load_all(manifests)? };
    let sizes = manifests.iter().filter_map(|manifest| manifest.tensor_parallel_size);
    Ok(args.group.or(options.world).or(sizes.max().filter(|it| *it > 1)))
}

fn total_slots(hosts: &[Host]) -> Result<usize> {
    let total = hosts.iter().map(|host| host.slots).sum();
    ensure!(total <= MAX_RANKS, "the hosts have {total} slots, and the limit is {MAX_RANKS}");
    Ok(total)
}

fn group_size(asked: Option<usize>, slots: usize) -> usize {
    asked.unwrap_or((slots / 2).clamp(2, 4))
}

fn ensure_group_fits(asked: Option<usize>, hosts: &[Host]) -> Result<()> {
    let slots = total_slots(hosts)?;
    let group = group_size(asked, slots);
    ensure!(
        (2..=MAX_GROUP.min(slots)).contains(&group),
        "a group of {group} does not fit: it must have from 2 to {MAX_GROUP} ranks, and the hosts have {slots} \
         slots in all; change --group, or add hosts"
    );
    Ok(())
}

/// Prints the first round's jobs or, if the slots are not known yet, the jobs that count them.
fn dry_run(runner: &FleetRunner, asked: Option<usize>) -> Result<Exit> {
    let hosts = &runner.hosts;
    let jobs = if hosts.iter().any(|it| it.takes_all_gpus) && slurm::gpus_on_each().is_none() {
        runner.start_jobs()?
    } else {
        ensure_group_fits(asked, hosts)?;
        let slots = Vec::from_iter((0..hosts.len()).flat_map(|host| hosts::slots(hosts, host)));
        let analysis = Analysis::new(&slots, group_size(asked, slots.len()), &[]);
        runner.round_jobs(0, schedule::next_round(&analysis, 0))?
    };
    jobs.into_iter().for_each(|launch| text::print(&text::shell_line(launch.argv)));
    Ok(Exit::Passed)
}

pub fn run(args: &Args, flags: &[String]) -> Result<Exit> {
    let options = &args.cases.options;
    ensure!(
        options.backend != BackendChoice::Auto,
        "name the back end with --backend cuda or --backend cpu, so that a host without a driver \
         cannot be cleared on its CPUs"
    );
    ensure!(options.skip.is_empty(), "a fleet clears a host only by every check; leave out --skip");
    ensure!(options.devices.is_empty(), "a fleet gives each slot its own GPU; leave out --devices");
    let (hosts, asked) = (hosts::read(&args.start, options)?, asked_group(args)?);
    if !hosts.iter().any(|host| host.takes_all_gpus) {
        ensure_group_fits(asked, &hosts)?;
    }
    let runner = FleetRunner { args, flags, hosts, supervisor: Supervisor::new()?, refusal: None };
    // This fails now if the launcher or the program is missing.
    args.start.argv(1, &[], &[])?;
    if args.start.dry_run {
        return dry_run(&runner, asked);
    }
    search(runner, &create_folder(options, "start-1.log")?.path, asked)
}

/// The jobs of a fleet that ended without a verdict would be taken for this one's, so the folder
/// must not have the log of a `first` job.
fn create_folder(options: &Options, first: &str) -> Result<Claimed> {
    let claimed = folder::create(options.out.as_deref(), "fleets")?;
    ensure!(
        !claimed.path.join(first).exists(),
        "{}: holds an earlier fleet; choose another --out",
        claimed.path.display()
    );
    Ok(claimed)
}

fn search(mut runner: FleetRunner, folder: &Path, asked: Option<usize>) -> Result<Exit> {
    let (exact, failed_starts) = (runner.args.cases.options.exact, runner.start(folder)?);
    let is_up = |host: &usize| failed_starts.iter().all(|run| run.slots[0].host != *host);
    let up = Vec::from_iter((0..runner.hosts.len()).filter(is_up));
    let slots = Vec::from_iter(up.iter().flat_map(|host| hosts::slots(&runner.hosts, *host)));
    // A rank by itself makes no collective call, and so could not clear its slot.
    let group = group_size(asked, total_slots(&runner.hosts)?).min(slots.len()).max(2);
    if failed_starts.is_empty() && runner.stop_reason().is_none() {
        ensure_group_fits(asked, &runner.hosts)?;
    }
    text::print(&format!(
        "fleet: {} slots on {} hosts, in groups of {group}",
        slots.len(),
        up.len()
    ));

    let (mut runs, mut round) = (Vec::<GroupRun>::new(), 0);
    let trials = loop {
        let trials = Vec::from_iter(runs.iter().map(GroupRun::trial));
        let groups = schedule::next_round(&Analysis::new(&slots, group, &trials), round);
        if groups.is_empty() || runner.stop_reason().is_some() {
            break trials;
        }
        runs.extend(runner.round(folder, round, groups)?);
        if exact {
            vote::set_objections(&mut runs);
        }
        round += 1;
    };
    let (analysis, mut nvls) = (Analysis::new(&slots, group, &trials), Vec::new());
    if runner.stop_reason().is_none() {
        let causes =
            Vec::from_iter(conclusion::conclude(&analysis).iter().flat_map(|it| it.0.causes()));
        let is_sound =
            |slot: &Slot| analysis.has_passed(*slot) && !causes.iter().any(|it| it.names(*slot));
        let sound =
            up.into_iter().filter(|host| slots.iter().filter(|it| it.host == *host).all(is_sound));
        nvls = runner.nvls_round(folder, round, sound)?;
    }
    // A refusal ends the fleet without a verdict, unless a failure would be lost that way.
    let all_passed = failed_starts.is_empty() && runs.iter().chain(&nvls).all(GroupRun::passed);
    if let Some(why) = runner.refusal.as_ref().filter(|_| all_passed) {
        bail!("{why}");
    }
    let report = Report {
        hosts: &runner.hosts,
        runs: &runs,
        analysis: &analysis,
        failed_starts: &failed_starts,
        nvls: &nvls,
        stopped: runner.stop_reason(),
    };
    let (verdict, cleared) = report.verdict();
    publish(folder, &verdict, &cleared)
}

/// `cleared` is the hostfile of the cleared hosts.
fn publish(folder: &Path, verdict: &Verdict, cleared: &str) -> Result<Exit> {
    if let Some(fleet) = &verdict.fleet {
        text::print(&report::render(verdict, fleet, &folder.to_string_lossy()));
    }
    files::write_atomic(&folder.join(CLEARED), cleared.as_bytes())?;
    tpgate_judge::report::publish(folder, verdict)?;
    Ok(Exit::of(verdict.verdict == Outcome::Pass))
}
