//! Runs a round's jobs side by side. Each has a `tpgate-launch` of its own, which watches its ranks and
//! ends its processes.

use std::{
    fs::{self, File},
    os::unix::process::CommandExt,
    path::Path,
    process::{Child, Command, Stdio},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tpgate_base::{files, launch, text};
use tpgate_evidence::Check;
use tpgate_judge::verdict::{self, Verdict};

use super::cause::Slot;
use crate::{refusals, supervise::Supervisor};

/// Two `mpirun`s that start at the same moment can race to make their shared session folder.
const START_INTERVAL: Duration = Duration::from_millis(50);

pub struct Launch {
    /// The name of its run folder. Its output goes to a `.log` file beside that.
    pub name: String,
    /// In rank order.
    pub slots: Vec<Slot>,
    pub argv: Vec<String>,
    /// A variable that is set for it alone.
    pub environment: Option<&'static str>,
}

/// A job's verdict, or the error that it ended with.
pub type Ended = Result<Verdict, String>;

fn start(folder: &Path, launch: &Launch) -> Result<Child> {
    let log = folder.join(format!("{}.log", launch.name));
    let log = File::create(&log).with_context(|| format!("{}: cannot write it", log.display()))?;
    let mut command = Command::new(std::env::current_exe()?);
    command
        .args(&launch.argv[1..])
        .envs(launch.environment.map(|name| (name, "1")))
        .arg(format!("--parent={}", std::process::id()))
        .arg("--out")
        .arg(std::path::absolute(folder.join(&launch.name))?);
    // It has its own process group, so that Ctrl-C reaches it only through this process.
    command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).process_group(0);
    command.spawn().context("cannot start another tpgate-launch")
}

/// Whether an error says that the job was asked for wrongly, and so nothing of its hosts.
pub fn is_refusal(error: &str) -> bool {
    error.starts_with(refusals::TURNED_DOWN) || error.contains(launch::NO_SUCH_GPU)
}

fn log(folder: &Path, name: &str) -> String {
    let log = fs::read(folder.join(format!("{name}.log"))).unwrap_or_default();
    String::from_utf8_lossy(&log).into_owned()
}

/// The first thing that a job printed, which is its launcher's complaint if it never started.
pub fn first_words(folder: &Path, name: &str) -> String {
    let log = log(folder, name);
    let has_words =
        |line: &&str| line.contains(char::is_alphabetic) && !line.starts_with("tpgate: ");
    let words = Vec::from_iter(log.lines().filter(has_words).take(2).map(str::trim)).join(" ");
    format!("{}; see {}.log", text::shorten(&words, 300), folder.join(name).display())
}

fn read(folder: &Path, name: &str) -> Ended {
    files::read_versioned(&folder.join(name).join(verdict::FILE), verdict::SCHEMA).map_err(|_| {
        let log = log(folder, name);
        let error = log.lines().rev().find_map(|line| line.strip_prefix("error: "));
        error.unwrap_or("it ended without a verdict").to_owned()
    })
}

/// Whether a job that a signal may have cut short had got to a result of its own.
fn has_result(ended: &Ended) -> bool {
    let is_own = |verdict: &Verdict| {
        verdict.findings.is_empty() || verdict.findings.iter().any(|it| it.check != Check::RollCall)
    };
    ended.as_ref().is_ok_and(is_own)
}

/// Waits for all of the jobs. If this process is signalled, it ends them first, and gives `None` for
/// those that had no result by then.
pub fn run_all(
    folder: &Path,
    launches: &[Launch],
    supervisor: &Supervisor,
) -> Result<Vec<Option<Ended>>> {
    let (mut running, mut waiting, mut error) = (Vec::new(), launches.iter().enumerate(), None);
    let mut ended_by_itself = vec![false; launches.len()];
    loop {
        let must_stop = error.is_some() || supervisor.signal().is_some();
        match waiting.next().filter(|_| !must_stop).map(|(at, it)| (at, start(folder, it))) {
            Some((at, Ok(child))) => running.push((at, child)),
            Some((_, Err(failed))) => error = Some(failed),
            None if running.is_empty() => break,
            None => {}
        }
        running.retain_mut(|(at, child)| {
            let is_running = matches!(child.try_wait(), Ok(None));
            // A job takes a few seconds to clean up after it has written its verdict.
            let has_verdict = || folder.join(&launches[*at].name).join(verdict::FILE).exists();
            ended_by_itself[*at] |= (!is_running || has_verdict()) && supervisor.signal().is_none();
            is_running
        });
        for (_, child) in running.iter().filter(|_| must_stop) {
            let _ = kill(Pid::from_raw(child.id() as i32), Signal::SIGTERM);
        }
        thread::sleep(START_INTERVAL);
    }
    let counted = |(launch, by_itself): (&Launch, bool)| {
        Some(read(folder, &launch.name)).filter(|ended| by_itself || has_result(ended))
    };
    error.map_or_else(|| Ok(launches.iter().zip(ended_by_itself).map(counted).collect()), Err)
}
