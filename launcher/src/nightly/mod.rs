//! `tpgate-launch nightly`, which runs one job for each manifest, world size and precision, or for
//! each of the user's servers.

mod diagnose;
mod history;
mod last_good;
mod night;
mod served;
mod sweep;

use std::{
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use tpgate_base::{
    digest::Digest,
    exit::Exit,
    files,
    lock::FolderLock,
    refusal::{Refusal, RefusalKind},
    text::{self, printable},
};
use tpgate_judge::{
    report,
    verdict::{Outcome, Verdict},
};
use tpgate_manifest::{
    FamilyNotes, Manifest, Tier,
    options::{BackendChoice, Cases, count},
};
use tpgate_numerics::precision::Precision;

use self::{
    night::{Entry, Night, State},
    sweep::NcclSetting,
};
use super::{
    command::LaunchArgs,
    hostfile::Hosts,
    serve::ServeArgs,
    supervise::{Job, Supervisor},
};

#[derive(clap::Args)]
#[command(mut_arg("out", |flag| flag.help("The folder that holds every night [default: nights]")))]
#[command(mut_arg("manifests", |flag| flag.help("Manifests, or folders of them; at least one, unless there is --serve")))]
#[command(mut_arg("backend", |flag| flag.help("What to compute on; cpu or cuda must be named, unless there is --serve").hide_default_value(true)))]
#[command(mut_arg("tier", |flag| flag.help("The tier to run; a case without a golden or expected prompt fails [default: nightly]")))]
#[command(mut_arg("world", |flag| flag.help("With --serve, the server's tensor-parallel size")), mut_arg("prompt", |flag| flag.hide(true)))]
#[command(mut_arg("link_max_bytes", |flag| flag.help("The largest message of the link check, which one job of each world size runs [default: 256MiB with --backend cuda, else 128MiB]")))]
#[command(mut_arg("devices", |flag| flag.hide(true)), mut_arg("chat", |flag| flag.hide(true)))]
#[command(mut_arg("commands", |flag| flag.conflicts_with_all(["worlds", "precisions", "nccl_algos", "nccl_protos", "hostfile", "hosts", "launcher", "launcher_arg"])))]
pub struct Args {
    /// World sizes for manifests that ask for none [default: the hostfile's slots]
    #[arg(short = 'n', long, value_name = "N,…", value_delimiter = ',', value_parser = count(tpgate_base::ids::MAX_RANKS))]
    worlds: Vec<usize>,
    /// Precisions to run each manifest in [default: its own]
    #[arg(long, value_name = "P,…", value_delimiter = ',')]
    precisions: Vec<Precision>,
    /// Run each job of several ranks with each of these values of NCCL_ALGO
    #[arg(long, value_name = "ALGO,…", value_delimiter = ',', ignore_case = true, value_parser = sweep::ALGOS)]
    nccl_algos: Vec<String>,
    /// Run each job of several ranks with each of these values of NCCL_PROTO
    #[arg(long, value_name = "PROTO,…", value_delimiter = ',', ignore_case = true, value_parser = sweep::PROTOS)]
    nccl_protos: Vec<String>,
    /// Continue the latest night if it is unfinished and nothing has changed since
    #[arg(long)]
    resume: bool,
    /// Stop after this long, such as 90s, 45m or 6h, and mark the rest as not run
    #[arg(long, value_name = "TIME", value_parser = duration)]
    deadline: Option<Duration>,
    /// Delete the run folders of all but this many nights; their results stay
    #[arg(long, value_name = "NIGHTS", value_parser = count(1 << 20))]
    keep: Option<usize>,
    #[command(flatten)]
    cases: Cases,
    #[command(flatten)]
    pub serve: ServeArgs,
    #[command(flatten)]
    pub start: LaunchArgs,
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    tpgate_base::duration::parse(text).ok_or("write it as 90s, 45m or 6h")
}

struct NightRunner<'a> {
    args: &'a Args,
    flags: Vec<String>,
    hosts: Hosts,
    supervisor: Supervisor,
    deadline: Option<Instant>,
}

fn entries(args: &Args, manifest: &Manifest, hosts: &Hosts) -> Result<Vec<Entry>> {
    let (path, options) = (manifest.path.clone().unwrap_or_default(), &args.cases.options);
    let mut worlds =
        manifest.tensor_parallel_size.map_or_else(|| args.worlds.clone(), |own| vec![own]);
    // The one job of an unreadable manifest records why it cannot run.
    if manifest.unreadable.is_some() {
        worlds = vec![1];
    }
    worlds.extend(hosts.slots().filter(|_| worlds.is_empty()));
    ensure!(
        !worlds.is_empty(),
        "{}: it asks for no world size; give --worlds, such as 1,4",
        path.display()
    );
    let mut precisions: Vec<_> =
        args.precisions.iter().chain(&options.precision).copied().map(Some).collect();
    precisions.extend(precisions.is_empty().then_some(None));
    let family = FamilyNotes::beside(&path)?;
    let cases: Vec<String> = manifest.testcases.iter().map(|case| case.name.clone()).collect();
    let excused = |name| family.may_not_run.contains_key(name);
    let entry = Entry {
        manifest: path,
        name: manifest.name.clone(),
        tracked: family.performance.contains(&manifest.name),
        may_not_run: excused(&manifest.name) || cases.iter().all(excused),
        selected: cases.clone(),
        ..Entry::default()
    };
    let mut entries = Vec::new();
    for world in worlds {
        let settings = match world {
            1 => vec![NcclSetting::default()],
            _ => NcclSetting::all(&args.nccl_algos, &args.nccl_protos),
        };
        for &precision in &precisions {
            let swept = |nccl| Entry { world, precision, nccl, ..entry.clone() };
            entries.extend(settings.iter().cloned().map(swept));
        }
    }
    Ok(entries)
}

/// One job of each world size and NCCL setting tries large messages: the first that gets to run.
fn needs_large_messages(entry: &Entry, earlier: &[Entry]) -> bool {
    let has_tried = |job: &Entry| {
        job.large_messages
            && job.state != State::NotRun
            && (job.world, &job.nccl) == (entry.world, &entry.nccl)
    };
    entry.world > 1 && !earlier.iter().any(has_tried)
}

/// The jobs of tpgate's own ranks, and their manifests.
fn own_jobs(
    args: &Args,
    hosts: &Hosts,
    flags: &mut Vec<String>,
) -> Result<(Vec<Entry>, Vec<Manifest>)> {
    let options = &args.cases.options;
    ensure!(
        options.backend != BackendChoice::Auto,
        "name the back end with --backend cuda or --backend cpu, so that a night without drivers cannot pass on CPUs"
    );
    ensure!(
        !args.cases.manifests.is_empty(),
        "name the manifests to run, or their folder, or give --serve"
    );
    ensure!(
        options.world.is_none(),
        "a night has several world sizes; use --worlds in place of --world"
    );
    ensure!(
        options.backend == BackendChoice::Cuda
            || args.nccl_algos.len() + args.nccl_protos.len() == 0,
        "--nccl-algos and --nccl-protos would change nothing on CPUs; leave them out, or use --backend cuda"
    );
    let tier = options.tier.unwrap_or(Tier::Nightly);
    flags.push(format!("--tier={tier}"));
    let manifests = tpgate_manifest::load_each(&args.cases.manifests)?;
    let manifests = tpgate_manifest::select(manifests, &options.case, Some(tier))?;
    let jobs = manifests.iter().map(|it| entries(args, it, hosts)).collect::<Result<Vec<_>>>()?;
    Ok((jobs.concat(), manifests))
}

pub fn run(args: &Args, mut flags: Vec<String>) -> Result<Exit> {
    let (options, hosts) = (&args.cases.options, args.start.hosts()?);
    let (backend, (mut jobs, manifests)) = match args.serve.is_used() {
        true => ("server".to_owned(), args.serve.check(&flags).and_then(|()| served::jobs(args))?),
        false => (options.backend.to_string(), own_jobs(args, &hosts, &mut flags)?),
    };
    // Results may only be carried over from the same program, manifests, goldens and flags.
    let program = Digest::of(&files::read_bytes(&args.start.program()?, 1 << 31)?);
    let launcher = format!(
        "{} {:?} {}",
        args.start.launcher_settings(),
        options.link_max_bytes,
        args.serve.settings()
    );
    let plan =
        Digest::of(format!("{manifests:?}{jobs:?}{flags:?}{launcher}").as_bytes()).then(program.0);
    let deadline = args.deadline.map(|time| Instant::now() + time);
    let runner = NightRunner { args, flags, hosts, supervisor: Supervisor::new()?, deadline };
    if args.start.dry_run {
        for index in 0..jobs.len() {
            jobs[index].large_messages = needs_large_messages(&jobs[index], &jobs[..index]);
            text::print(&match &jobs[index].serve {
                Some((_, command)) => printable(command),
                None => runner.job(&jobs[index], None).command_line()?,
            });
        }
        return Ok(Exit::Passed);
    }

    let root = options.out.as_deref().unwrap_or(Path::new("nights"));
    let mut earlier = history::read(root);
    let resumed = earlier.pop_if(|(_, last)| args.resume && !last.finished && last.plan == plan);
    let folder = match &resumed {
        Some((folder, _)) => folder.clone(),
        None => tpgate_evidence::folder::create(None, root)?.path,
    };
    let _lock = FolderLock::take(&folder)?.with_context(|| {
        let night = folder.display();
        format!("{night}: this night is still running; wait for it, or leave out --resume")
    })?;
    let mut night = match resumed {
        // Another process may have added results before this one got the lock.
        Some(_) => Night::read(&folder)?,
        None => Night::new(backend, plan, jobs),
    };
    // A night that overlaps this one is never pruned by it, since nobody has seen its results yet.
    let old = args.keep.map_or(0, |keep| earlier.len().saturating_sub(keep - 1));
    let prunable: Vec<_> =
        earlier[..old].iter().filter(|(it, _)| !FolderLock::is_held(it)).collect();
    let finished = runner.run_pending(&folder, &mut night)?;
    let backend = night.backend.clone();
    let alike = || earlier.iter().map(|it| &it.1).filter(|old| old.backend == backend);
    let before = history::by_case(alike());
    night.changes = [
        served::upgrades(&night.jobs),
        history::changes(&night, &before),
        last_good::changes(&night, &before),
    ]
    .concat();
    let mut verdict = night.close(&folder, finished)?;
    verdict.trends = history::trends(&night, &history::by_case(alike().chain([&night])));
    report::publish(&folder, &verdict)?;
    text::print(&night.table(&folder));
    history::prune(prunable.into_iter().filter(|(it, _)| !FolderLock::is_held(it)))?;
    Ok(Exit::of(verdict.verdict == Outcome::Pass))
}

impl NightRunner<'_> {
    /// Builds an entry's job. If `moved` is a verdict, the ranks go to other hosts and GPUs than
    /// they had in it.
    fn job(&self, entry: &Entry, moved: Option<&Verdict>) -> Job<'_> {
        let (start, options, world) = (&self.args.start, &self.args.cases.options, entry.world);
        let mut arguments = vec!["run".to_owned(), super::path_argument(&entry.manifest)];
        arguments.extend_from_slice(&self.flags);
        arguments.extend(entry.precision.map(|it| format!("--precision={it}")));
        if !options.case.is_empty() {
            arguments.extend(entry.selected.iter().map(|name| format!("--case={name}")));
        }
        arguments.extend(entry.large_messages.then(|| super::large_messages(options)));
        let rank_hosts = start.rank_hosts(&self.hosts, options, world, moved.is_some().into());
        let rotation = moved.and_then(diagnose::rotated_gpus);
        let environment = rotation.into_iter().chain(entry.nccl.variables()).collect();
        Job { start, world, rank_hosts, arguments, options, environment }
    }

    /// Returns the reason why the night must stop, if it was signalled or its deadline has passed.
    fn stop_reason(&self) -> Option<String> {
        let late = self.deadline.is_some_and(|deadline| Instant::now() > deadline);
        self.supervisor
            .signal()
            .map(|signal| format!("the night was ended by {signal}"))
            .or(late.then(|| "the deadline passed".to_owned()))
    }

    /// Runs a job once, unless the night must stop. If `moved` is an earlier attempt's verdict, the
    /// ranks go to other devices, or the server runs in eager mode.
    fn attempt(
        &self,
        night: &Path,
        entry: &mut Entry,
        moved: Option<&Verdict>,
    ) -> Result<Option<Result<Verdict, Refusal>>> {
        if self.stop_reason().is_some() {
            return Ok(None);
        }
        let mut stem = text::word(&entry.label().replace(' ', "-"));
        stem.truncate(200);
        let name = (1..)
            .map(|count| format!("{stem}.{count}"))
            .find(|name| !night.join(name).exists())
            .unwrap_or(stem);
        let again = if entry.runs.is_empty() { "" } else { ", again" };
        text::print(&format!("== {}{again}", printable(&entry.label())));
        let out = night.join(&name);
        let verdict = match entry.serve {
            Some((index, _)) => self.serve(index, moved.is_some(), &out)?,
            None => {
                self.supervisor.run(&self.job(entry, moved), Some(&out), self.deadline)?.verdict
            }
        };
        entry.runs.extend(verdict.is_ok().then_some(name));
        // A server's job that is cut short leaves no verdict.
        Ok(Some(verdict)
            .filter(|it| it.is_ok() || entry.serve.is_none() || self.stop_reason().is_none()))
    }

    /// Runs the pending jobs, and saves the night after each. Returns whether none is left pending.
    fn run_pending(&self, folder: &Path, night: &mut Night) -> Result<bool> {
        night.save(folder)?;
        for index in 0..night.jobs.len() {
            let mut entry = night.jobs[index].clone();
            if entry.state != State::Pending {
                continue;
            }
            entry.large_messages = needs_large_messages(&entry, &night.jobs[..index]);
            match self.attempt(folder, &mut entry, None)? {
                Some(Err(why)) => {
                    entry.may_not_run &= why.kind == RefusalKind::Unsupported;
                    (entry.state, entry.why) = (State::NotRun, Some(why.message));
                }
                Some(Ok(verdict))
                    if !diagnose::was_only_interrupted(&verdict)
                        || self.stop_reason().is_none() =>
                {
                    entry.record(&verdict);
                    if entry.state == State::Fail {
                        // The failure is on disk before any rerun, so that resuming cannot lose it.
                        night.jobs[index] = entry.clone();
                        night.save(folder)?;
                        self.diagnose(folder, &mut entry, &verdict)?;
                    }
                }
                _ => entry.why = self.stop_reason(),
            }
            night.jobs[index] = entry;
            night.save(folder)?;
        }
        Ok(night.jobs.iter().all(|entry| entry.state != State::Pending))
    }

    fn diagnose(&self, folder: &Path, entry: &mut Entry, first: &Verdict) -> Result<()> {
        let is_served = entry.serve.is_some();
        let rerun = |moved: bool| {
            let outcome = self.attempt(folder, entry, moved.then_some(first))?;
            Ok(outcome.and_then(Result::ok).filter(|_| self.stop_reason().is_none()))
        };
        (entry.diagnosis, entry.in_eager_mode) = match is_served {
            true => served::diagnose(first, rerun)?,
            false => (diagnose::diagnose(first, rerun)?, None),
        };
        Ok(())
    }
}
