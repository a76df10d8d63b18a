//! Runs one job from start to clean-up, with the collector in this process.

use std::{
    os::unix::process::CommandExt,
    path::Path,
    process::{Command, Stdio},
    sync::{Arc, OnceLock},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use nix::unistd::Pid;
use signal_hook::iterator::Signals;
use tpgate_base::{
    invocation::{Invocation, RunCommands},
    refusal::RefusalKind,
    text,
};
use tpgate_collector::RunOutcome;
use tpgate_manifest::options::Options;

use super::{command::LaunchArgs, processes, refusals, relay};

pub struct Job<'a> {
    pub start: &'a LaunchArgs,
    pub world: usize,
    /// Each rank's host. If it is empty, the launcher places the ranks.
    pub rank_hosts: Vec<String>,
    /// The arguments for tpgate.
    pub arguments: Vec<String>,
    pub options: &'a Options,
    pub environment: Vec<(&'static str, String)>,
}

impl Job<'_> {
    fn variables(&self) -> Vec<&str> {
        self.environment.iter().map(|(name, _)| *name).collect()
    }

    fn argv(&self) -> Result<Vec<String>> {
        let start = self.start.argv(self.world, &self.rank_hosts, &self.variables())?;
        Ok([start, self.arguments.clone()].concat())
    }

    fn commands(&self) -> Result<RunCommands> {
        let start = self.start.relaunch_argv(self.world, &self.rank_hosts, &self.variables())?;
        let mut invocation = Invocation::here([start, self.arguments.clone()].concat());
        let own = self.environment.iter().map(|(name, value)| ((*name).to_owned(), value.clone()));
        invocation.environment.extend(own);
        Ok(invocation.commands(&self.start.program()?))
    }

    pub fn command_line(&self) -> Result<String> {
        self.argv().map(text::shell_line)
    }
}

pub struct Supervisor {
    signal: Arc<OnceLock<String>>,
}

impl Supervisor {
    pub fn new() -> Result<Self> {
        nix::sys::prctl::set_child_subreaper(true).context("cannot adopt the job's processes")?;
        let (mut signals, signal) =
            (Signals::new(tpgate_collector::SIGNALS)?, Arc::new(OnceLock::new()));
        let received = signal.clone();
        thread::spawn(move || {
            signals
                .forever()
                .for_each(|number| drop(received.set(tpgate_collector::signal_name(number))))
        });
        Ok(Self { signal })
    }

    /// The signal that this process has been sent, if any.
    pub fn signal(&self) -> Option<&String> {
        self.signal.get()
    }

    pub fn run(
        &self,
        job: &Job,
        out: Option<&Path>,
        deadline: Option<Instant>,
    ) -> Result<RunOutcome> {
        let (argv, local) = (job.argv()?, job.start.is_local(&job.rank_hosts));
        let collector = tpgate_collector::Collector::open(
            job.options,
            out,
            job.world,
            local,
            job.arguments.clone(),
            job.commands()?,
        )?;
        let mut command = Command::new(&argv[0]);
        command
            .args(&argv[1..])
            .envs(collector.address.to_environment())
            .envs(job.environment.clone())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        // The launcher gets its own process group, so that Ctrl-C reaches only this process, which
        // writes the verdict.
        let (child, handle) =
            (command.stdin(Stdio::null()).process_group(0).spawn(), collector.handle.clone());
        let mut child = match child {
            Ok(child) => child,
            Err(error) => {
                handle.abandon(
                    RefusalKind::Environment.because(format!("cannot start {}: {error}", argv[0])),
                );
                return Ok(collector.run());
            }
        };
        let relay_handle = handle.clone();
        let relays = relay::start(&mut child, move |line| {
            if let Some(why) = refusals::in_line(line) {
                relay_handle.turned_down(RefusalKind::Environment.because(why));
            }
        });
        let (launcher, waiter_handle) = (Pid::from_raw(child.id() as i32), handle.clone());
        let waiting = thread::spawn(move || {
            waiter_handle.job_ended(
                child.wait().map_or_else(|error| error.to_string(), |status| status.to_string()),
            )
        });
        let outcome = thread::scope(|scope| {
            let collecting = scope.spawn(|| collector.run());
            while !collecting.is_finished() {
                let late = deadline
                    .filter(|&deadline| Instant::now() > deadline)
                    .map(|_| "the deadline".to_owned());
                self.signal().cloned().or(late).into_iter().for_each(|why| handle.interrupted(why));
                thread::sleep(Duration::from_millis(10));
            }
            collecting.join()
        });
        processes::end_all(launcher, || waiting.is_finished());
        processes::wait_until(5, || relays.iter().all(thread::JoinHandle::is_finished));
        outcome.ok().context("the collector failed, which is a bug in tpgate")
    }
}
