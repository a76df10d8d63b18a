//! Makes sure that no process of a job outlives it.

use std::{
    fs,
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use nix::{
    sys::{
        prctl,
        signal::{Signal, kill},
        wait::{WaitPidFlag, WaitStatus, waitpid},
    },
    unistd::Pid,
};

/// Returns this process's descendants, each with the letter of its state. The supervisor is a subreaper,
/// so orphans remain its descendants.
fn descendants() -> Vec<(Pid, char)> {
    let entry = |entry: fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?);
        let status = fs::read_to_string(entry.path().join("stat")).ok()?;
        let mut fields = status.rsplit_once(')')?.1.split_whitespace();
        let state = fields.next()?.chars().next()?;
        Some((pid, state, Pid::from_raw(fields.next()?.parse().ok()?)))
    };
    let all: Vec<_> =
        fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(entry).collect();
    let (mut found, mut parents) = (Vec::new(), vec![Pid::this()]);
    while let Some(parent) = parents.pop() {
        for &(pid, state, _) in all.iter().filter(|(.., of)| *of == parent) {
            found.push((pid, state));
            parents.push(pid);
        }
    }
    found
}

/// Has this process sent SIGTERM when its parent ends, even if that is killed.
pub fn end_with_parent(parent: i32) -> Result<()> {
    prctl::set_pdeathsig(Signal::SIGTERM)?;
    ensure!(Pid::parent().as_raw() == parent, "the night or fleet that started this job has ended");
    Ok(())
}

pub fn wait_until(seconds: u64, done: impl Fn() -> bool) -> bool {
    let deadline = Instant::now() + Duration::from_secs(seconds);
    while !done() {
        if Instant::now() > deadline {
            return false;
        }
        thread::sleep(Duration::from_millis(10));
    }
    true
}

/// Ends all of a job's processes. The launcher first gets time to exit by itself, since it then
/// cleans up its shared memory and its other hosts. If it does not, it is sent SIGTERM. Whatever is
/// left after that is killed.
pub fn end_all(launcher: Pid, has_ended: impl Fn() -> bool) {
    for (pid, _) in descendants().into_iter().filter(|(_, state)| *state == 'T') {
        let _ = kill(pid, Signal::SIGKILL);
    }
    if !wait_until(3, &has_ended) {
        let _ = kill(launcher, Signal::SIGTERM);
        wait_until(3, &has_ended);
    }
    wait_until(5, || {
        let remaining = descendants();
        remaining.iter().for_each(|(pid, _)| _ = kill(*pid, Signal::SIGKILL));
        // Reap children only after the launcher has ended, so that the thread that waits for it
        // gets its exit status.
        while has_ended()
            && waitpid(None, Some(WaitPidFlag::WNOHANG))
                .is_ok_and(|status| status != WaitStatus::StillAlive)
        {}
        remaining.is_empty()
    });
}

/// It waits until its stdin closes, which happens however this process ends.
const WATCHDOG: &str = "trap '' TERM; read -r _; kill -TERM 0; sleep 2; kill -KILL 0";

/// A process group whose leader ends it if this process is killed.
pub struct Group {
    leader: Child,
}

impl Group {
    pub fn new() -> Result<Self> {
        let mut shell = Command::new("sh");
        shell
            .args(["-c", WATCHDOG])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        Ok(Self { leader: shell.process_group(0).spawn().context("cannot start sh")? })
    }

    pub fn spawn(&self, mut command: Command) -> Result<Child> {
        let child = command.process_group(self.leader.id() as i32).stdin(Stdio::null()).spawn();
        child.with_context(|| format!("cannot start {}", command.get_program().display()))
    }

    /// The living descendants but for the leader. Those that have left the group count too.
    fn members(&self) -> Vec<Pid> {
        let is_member =
            |(pid, state): &(Pid, char)| *state != 'Z' && pid.as_raw() != self.leader.id() as i32;
        descendants().into_iter().filter(is_member).map(|it| it.0).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.members().is_empty()
    }

    /// They get SIGTERM, and SIGKILL after `grace` seconds.
    pub fn end_members(&self, grace: u64) {
        let send = |signal| self.members().into_iter().for_each(|it| _ = kill(it, signal));
        send(Signal::SIGTERM);
        wait_until(grace, || self.is_empty());
        wait_until(5, || {
            send(Signal::SIGKILL);
            self.is_empty()
        });
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.end_members(0);
        let _ = self.leader.kill();
        while waitpid(None, Some(WaitPidFlag::WNOHANG)).is_ok_and(|it| it != WaitStatus::StillAlive)
        {
        }
        let _ = self.leader.wait();
    }
}
