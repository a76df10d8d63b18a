//! Runs a server's job on another host, as the one rank of an MPI launcher. The hosts share no
//! folder, so the verdict comes back on stdout.

use std::{
    env, fs,
    io::{BufRead, BufReader, Read},
    path::Path,
    process::{Command, Stdio},
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use nix::unistd::Pid;
use tpgate_base::{exit::Exit, files, sync::lock, text};
use tpgate_judge::{
    report,
    verdict::{self, Outcome, Verdict},
};

use super::job::Args;
use crate::{
    processes,
    supervise::{self, Supervisor},
};

const HEARTBEAT: &str = "[tpgate.alive]";
const VERDICT: &str = "[tpgate.verdict] ";
/// Open MPI is told to forward the variables with these prefixes too.
const FORWARDED: [&str; 3] = ["TPGATE_API_KEY", "TPGATE_TAP_", "VLLM_"];

pub fn start_heartbeat() {
    thread::spawn(|| {
        loop {
            text::print(HEARTBEAT);
            thread::sleep(Duration::from_millis(250));
        }
    });
}

pub fn send(verdict: &Verdict) -> Result<()> {
    text::print(&format!("{VERDICT}{}", serde_json::to_string(verdict)?));
    Ok(())
}

/// Passes on the job's other lines, and returns its verdict's. `heard` is when the last one came.
fn listen(pipe: impl Read, heard: &Mutex<Instant>) -> Option<String> {
    let mut verdict = None;
    for line in BufReader::new(pipe).split(b'\n').map_while(Result::ok) {
        *lock(heard) = Instant::now();
        let line = String::from_utf8_lossy(&line);
        match line.split_once(VERDICT) {
            Some(("", json)) => verdict = Some(json.to_owned()),
            _ if line == HEARTBEAT => {}
            _ => text::print(&line),
        }
    }
    verdict
}

/// The job's folder has the same path on both hosts.
pub fn run(
    args: &Args,
    flags: &[String],
    (host, out): (&str, &Path),
    supervisor: &Supervisor,
) -> Result<Exit> {
    let Args { serve, cases, start, .. } = args;
    let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let names =
        Vec::from_iter(names.filter(|name| FORWARDED.iter().any(|it| name.starts_with(it))));
    let mut argv = start.launcher_argv(
        1,
        &[host.to_owned()],
        &Vec::from_iter(names.iter().map(String::as_str)),
    )?;
    argv.extend(serve.job_argv(&serve.commands[0], (cases, start), flags)?);
    let mut command = Command::new(&argv[0]);
    command.args(&argv[1..]).arg("--is-remote").arg("--out").arg(out).stdin(Stdio::null());
    let mut child = supervise::with_pipes(command)
        .spawn()
        .with_context(|| format!("cannot start {}", argv[0]))?;
    let (launcher, heard) =
        (Pid::from_raw(child.id() as i32), Arc::new(Mutex::new(Instant::now())));
    let (pipe, own) = (child.stdout.take().context("no pipe")?, heard.clone());
    let listening = thread::spawn(move || listen(pipe, &own));
    let is_silent = || lock(&heard).elapsed() > cases.options.timeout;
    let (error, was_silent) = (
        supervise::wait_for(child, 10, || supervisor.signal().is_some() || is_silent()),
        is_silent(),
    );
    processes::end_all(launcher, || true);
    let Some(json) = listening.join().ok().flatten() else {
        ensure!(
            !was_silent,
            "the host said nothing for {} s (--timeout)",
            cases.options.timeout.as_secs_f64()
        );
        return Err(anyhow!(error));
    };
    let verdict: Verdict =
        files::parse_versioned(&json, verdict::SCHEMA).context("the host's verdict")?;
    fs::create_dir_all(out).with_context(|| format!("{}: cannot create it", out.display()))?;
    report::publish(out, &verdict)?;
    Ok(Exit::of(verdict.verdict == Outcome::Pass))
}
