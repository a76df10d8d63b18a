//! Starts the user's server, keeps its log, waits until it answers, and ends all its processes.

use std::{
    env,
    fs::{self, File},
    io::{self, Write},
    net::{Ipv4Addr, TcpListener},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    process::{Child, Command},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use tpgate_base::text::{printable, shorten};
use tpgate_evidence::served::LOG;

use super::{PORT, Secrets};
use crate::{
    processes::{self, Group},
    relay,
};

const LAST_LINES: usize = 30;
/// An MPI launcher sets variables with these prefixes for its ranks. A server that saw them could
/// take itself for one.
const OF_RANKS: [&str; 6] = ["OMPI_", "ORTE_", "PMI_", "PMIX_", "PRTE_", "SLURM_STEP_NUM_TASKS"];

/// A program that a rank starts must not take itself for that rank.
pub fn start_outside_the_job(command: &mut Command) {
    for (name, _) in env::vars_os().filter(|_| tpgate_base::launch::launched().is_some()) {
        if OF_RANKS.iter().any(|it| name.to_string_lossy().starts_with(it)) {
            command.env_remove(name);
        }
    }
}

pub struct Server<'a> {
    pub url: String,
    agent: ureq::Agent,
    group: &'a Group,
    shell: Child,
    log: PathBuf,
    logging: JoinHandle<()>,
}

impl<'a> Server<'a> {
    /// Its log goes into `folder`.
    pub fn start(
        group: &'a Group,
        command: &str,
        environment: &[(&str, &Path)],
        folder: &Path,
    ) -> Result<Self> {
        let free = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|it| it.local_addr());
        let address = free.context("no port on loopback is free")?;
        let (log, secrets) = (folder.join(LOG), Secrets::of(command));
        let file = File::options().append(true).create(true).mode(0o600).open(&log);
        let file = file.with_context(|| format!("{}: cannot write it", log.display()))?;
        let (reader, writer) = io::pipe()?;
        let mut shell = Command::new("bash");
        shell.arg("-c").arg(command.replace(PORT, &address.port().to_string()));
        shell.envs(environment.iter().copied()).stdout(writer.try_clone()?).stderr(writer);
        start_outside_the_job(&mut shell);
        let shell = group.spawn(shell)?;
        let write = move |line: &str| drop((&file).write_all(secrets.hide(line).as_bytes()));
        let logging = thread::spawn(|| relay::copy_lines(reader, io::sink(), write));
        let agent = tpgate_http::agent()
            .proxy(None)
            .max_redirects(0)
            .max_idle_connections(0)
            .build()
            .new_agent();
        Ok(Self { url: format!("http://{address}"), agent, group, shell, log, logging })
    }

    /// How it has ended, if it has. A command may leave the server running in the background.
    pub fn ending(&mut self) -> Option<String> {
        let status = self.shell.try_wait().ok()??;
        (!status.success() || self.group.is_empty()).then(|| status.to_string())
    }

    /// A server that is still loading does not answer, or answers 503.
    pub fn answers(&self, wait: Duration) -> bool {
        let request = self.agent.get(format!("{}/v1/models", self.url));
        let reply = request.config().timeout_global(Some(wait)).build().call();
        reply.is_ok_and(|it| !it.status().is_server_error())
    }

    /// Returns why it is not ready, unless it is or `must_stop` ended the wait.
    pub fn wait(&mut self, limit: Duration, must_stop: impl Fn() -> bool) -> Option<String> {
        let began = Instant::now();
        while !self.answers(Duration::from_secs(2)) && !must_stop() {
            if let Some(ending) = self.ending() {
                return Some(format!("the server ended before it was ready ({ending})"));
            }
            if began.elapsed() > limit {
                let (url, seconds) = (&self.url, limit.as_secs_f64());
                return Some(format!(
                    "the server was not ready at {url} within {seconds} s (--ready-timeout)"
                ));
            }
            thread::sleep(Duration::from_millis(100));
        }
        None
    }

    /// Its processes get `grace` seconds to end by themselves. Returns the end of its log.
    pub fn stop(self, grace: u64) -> String {
        self.group.end_members(grace);
        processes::wait_until(2, || self.logging.is_finished());
        let log = fs::read(&self.log).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let lines = log.lines().rev().filter(|it| !it.trim().is_empty()).take(LAST_LINES);
        let mut lines =
            Vec::from_iter(lines.map(|it| format!("  {}", printable(&shorten(it, 300)))));
        lines.push(if lines.is_empty() {
            "it printed nothing".into()
        } else {
            format!("{LOG} ends with:")
        });
        lines.reverse();
        lines.join("\n")
    }
}
