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
use tpgate_base::files;
use tpgate_judge::verdict::{self, Verdict};

use crate::supervise::Supervisor;

/// Two `mpirun`s that start at the same moment can race to make their shared session folder.
const START_INTERVAL: Duration = Duration::from_millis(50);

pub struct Launch {
    /// The name of its run folder. Its output goes to a `.log` file beside that.
    pub name: String,
    pub argv: Vec<String>,
}

/// A job's verdict, or the error that it ended with.
pub type Ended = Result<Verdict, String>;

fn start(folder: &Path, launch: &Launch) -> Result<Child> {
    let log = folder.join(format!("{}.log", launch.name));
    let log = File::create(&log).with_context(|| format!("{}: cannot write it", log.display()))?;
    let mut command = Command::new(std::env::current_exe()?);
    command
        .args(&launch.argv[1..])
        .arg("--out")
        .arg(std::path::absolute(folder.join(&launch.name))?);
    // It has its own process group, so that Ctrl-C reaches it only through this process.
    command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).process_group(0);
    command.spawn().context("cannot start another tpgate-launch")
}

fn read(folder: &Path, name: &str) -> Ended {
    files::read_versioned(&folder.join(name).join(verdict::FILE), verdict::SCHEMA).map_err(|_| {
        let log = fs::read(folder.join(format!("{name}.log"))).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let error = log.lines().rev().find_map(|line| line.strip_prefix("error: "));
        error.unwrap_or("it ended without a verdict").to_owned()
    })
}

/// Waits for all of the jobs. If this process is signalled, it ends them first.
pub fn run_all(folder: &Path, launches: &[Launch], supervisor: &Supervisor) -> Result<Vec<Ended>> {
    let (mut running, mut waiting, mut error) = (Vec::new(), launches.iter(), None);
    loop {
        let must_stop = error.is_some() || supervisor.signal().is_some();
        match waiting.next().filter(|_| !must_stop).map(|launch| start(folder, launch)) {
            Some(Ok(child)) => running.push(child),
            Some(Err(failed)) => error = Some(failed),
            None if running.is_empty() => break,
            None => {}
        }
        running.retain_mut(|child| matches!(child.try_wait(), Ok(None)));
        for child in running.iter().filter(|_| must_stop) {
            let _ = kill(Pid::from_raw(child.id() as i32), Signal::SIGTERM);
        }
        thread::sleep(START_INTERVAL);
    }
    error
        .map_or_else(|| Ok(launches.iter().map(|launch| read(folder, &launch.name)).collect()), Err)
}
