//! Runs one job from start to clean-up, with the collector in this process.

use std::{
    os::unix::process::CommandExt,
    path::Path,
    process::{Child, Command, Stdio},
    sync::{Arc, Mutex, OnceLock},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use signal_hook::iterator::Signals;
use tpgate_base::{
    files,
    invocation::{Invocation, RunCommands},
    refusal::RefusalKind,
    sync::lock,
    text,
};
use tpgate_collector::{Collector, CollectorAddress, Message, RunOutcome, SIGNALS, signal_name};
use tpgate_judge::verdict::{self, Verdict};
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
        let variables = [&CollectorAddress::VARIABLES[..], &self.variables()].concat();
        let start = self.start.argv(self.world, &self.rank_hosts, &variables)?;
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

pub fn with_pipes(mut command: Command) -> Command {
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Passes on a child's output until it ends. Once it `must_stop`, it gets SIGTERM, and SIGKILL
/// `grace` seconds later. Returns its last error, or else how it ended.
pub fn wait_for(mut child: Child, grace: u64, must_stop: impl Fn() -> bool) -> String {
    let (error, pid) = (Arc::new(Mutex::new(None)), Pid::from_raw(child.id() as i32));
    let seen = error.clone();
    let relays = relay::start(&mut child, move |line| {
        if let Some(why) =
            line.strip_prefix("error: ").map(str::to_owned).or(refusals::in_line(line))
        {
            *lock(&seen) = Some(why.trim_end().to_owned());
        }
    });
    let waiting =
        thread::spawn(move || child.wait().map_or_else(|it| it.to_string(), |it| it.to_string()));
    while !waiting.is_finished() && !must_stop() {
        thread::sleep(Duration::from_millis(10));
    }
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        if !waiting.is_finished() && kill(pid, signal).is_ok() {
            processes::wait_until(grace, || waiting.is_finished());
        }
    }
    processes::wait_until(2, || relays.iter().all(thread::JoinHandle::is_finished));
    let ending = format!("it ended without a verdict ({})", waiting.join().unwrap_or_default());
    lock(&error).take().unwrap_or(ending)
}

/// Waits for a command that writes its verdict into `out`. The error is why there is none.
pub fn verdict_of(
    child: Child,
    out: &Path,
    must_stop: impl Fn() -> bool,
) -> Result<Verdict, String> {
    let error = wait_for(child, 90, must_stop);
    files::read_versioned(&out.join(verdict::FILE), verdict::SCHEMA).map_err(|_| error)
}

pub struct Supervisor {
    signal: Arc<OnceLock<String>>,
}

impl Supervisor {
    pub fn new() -> Result<Self> {
        nix::sys::prctl::set_child_subreaper(true).context("cannot adopt the job's processes")?;
        let (mut signals, signal) = (Signals::new(SIGNALS)?, Arc::new(OnceLock::new()));
        let received = signal.clone();
        thread::spawn(move || signals.forever().for_each(|it| drop(received.set(signal_name(it)))));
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
        let (arguments, commands) = (job.arguments.clone(), job.commands()?);
        let collector = Collector::open(job.options, out, job.world, local, arguments, commands)?;
        let [handle, relay_handle, waiter_handle] = [(); 3].map(|()| collector.handle.clone());
        let child = Command::new(&argv[0])
            .args(&argv[1..])
            .envs(collector.address.to_environment())
            .envs(job.environment.clone())
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            // The launcher gets its own process group, so that Ctrl-C reaches only this process,
            // which writes the verdict.
            .process_group(0)
            .spawn();
        let mut child = match child {
            Ok(child) => child,
            Err(error) => {
                let why = format!("cannot start {}: {error}", argv[0]);
                handle.send(Message::Abandoned(RefusalKind::Environment.because(why)));
                return Ok(collector.run());
            }
        };
        let relays = relay::start(&mut child, move |line| {
            if let Some(why) = refusals::in_line(line) {
                relay_handle.send(Message::TurnedDown(RefusalKind::Environment.because(why)));
            }
        });
        let launcher = Pid::from_raw(child.id() as i32);
        let waiting = thread::spawn(move || {
            let status = child.wait().map_or_else(|error| error.to_string(), |it| it.to_string());
            waiter_handle.send(Message::JobEnded(status));
        });
        let collecting = thread::spawn(|| collector.run());
        while !collecting.is_finished() {
            let is_late = deadline.is_some_and(|deadline| Instant::now() > deadline);
            if let Some(why) = self.signal().cloned().or(is_late.then(|| "the deadline".into())) {
                handle.send(Message::Interrupted(why));
            }
            thread::sleep(Duration::from_millis(10));
        }
        processes::end_all(launcher, || waiting.is_finished());
        processes::wait_until(5, || relays.iter().all(thread::JoinHandle::is_finished));
        collecting.join().ok().context("the collector failed, which is a bug in tpgate")
    }
}
