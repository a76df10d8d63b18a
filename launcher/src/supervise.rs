//! One job from start to clean-up, with the keeper in this process.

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
use tpgate_base::refusal::RefusalKind;
use tpgate_base::text;
use tpgate_collector::RunOutcome;
use tpgate_manifest::options::Options;

use super::{command::Start, processes};

pub struct Job<'a> {
    pub start: &'a Start,
    pub world: usize,
    /// Each rank's host; empty to leave that to the launcher.
    pub seats: Vec<String>,
    /// For tpgate.
    pub arguments: Vec<String>,
    pub options: &'a Options,
    pub environment: Vec<(&'static str, String)>,
}

impl Job<'_> {
    fn words(&self) -> Result<Vec<String>> {
        let variables: Vec<&str> = self.environment.iter().map(|(name, _)| *name).collect();
        Ok([self.start.words(self.world, &self.seats, &variables)?, self.arguments.clone()]
            .concat())
    }

    pub fn command_line(&self) -> Result<String> {
        self.words().map(text::shell_line)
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
        let noted = signal.clone();
        thread::spawn(move || {
            signals
                .forever()
                .for_each(|number| drop(noted.set(tpgate_collector::signal_name(number))))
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
        let (words, local) = (job.words()?, job.start.is_local(&job.seats));
        let collector = tpgate_collector::open_for_run(
            job.options,
            out,
            job.world,
            local,
            job.arguments.clone(),
        )?;
        let mut command = Command::new(&words[0]);
        command
            .args(&words[1..])
            .envs(collector.address.to_environment())
            .envs(job.environment.clone());
        // In a group of its own, so that Ctrl-C reaches only the one who writes the verdict.
        let (child, handle) =
            (command.stdin(Stdio::null()).process_group(0).spawn(), collector.handle.clone());
        let mut child = match child {
            Ok(child) => child,
            Err(error) => {
                handle.abandon(
                    RefusalKind::Environment.because(format!("cannot start {}: {error}", words[0])),
                );
                return Ok(collector.keep());
            }
        };
        let (launcher, told) = (Pid::from_raw(child.id() as i32), handle.clone());
        let waiting = thread::spawn(move || {
            told.job_ended(
                child.wait().map_or_else(|error| error.to_string(), |status| status.to_string()),
            )
        });
        let kept = thread::scope(|scope| {
            let keeping = scope.spawn(|| collector.keep());
            while !keeping.is_finished() {
                let late = deadline
                    .filter(|&deadline| Instant::now() > deadline)
                    .map(|_| "the deadline".to_owned());
                self.signal().cloned().or(late).into_iter().for_each(|why| handle.interrupted(why));
                thread::sleep(Duration::from_millis(10));
            }
            keeping.join()
        });
        processes::end(launcher, || waiting.is_finished());
        kept.ok().context("the collector failed, which is a bug in tpgate")
    }
}
