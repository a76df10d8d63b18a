//! Starts one server with the tap, probes it, stops it and audits its recording.

use std::{
    collections::BTreeMap,
    env,
    path::{self, Path},
    process::Command,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use tpgate_base::{
    digest::Digest,
    exit::Exit,
    files, host,
    invocation::{self, Invocation},
    text,
};
use tpgate_evidence::{
    folder,
    served::{AUDIT, PROBE, RECORDING},
    tap::Recording,
};
use tpgate_judge::{
    report,
    verdict::{Outcome, Verdict},
};
use tpgate_manifest::options::Cases;

use super::{Secrets, ServeArgs, merged::Parts, remote, server::Server};
use crate::{
    command::LaunchArgs,
    processes::{self, Group},
    supervise::{self, Supervisor},
};

const KEY: &str = "TPGATE_API_KEY";
const READY_TIMEOUT: Duration = Duration::from_secs(30 * 60);
/// How many seconds a server gets to end, and how many if this process must end too.
const GRACE: [u64; 2] = [60, 3];
/// A file that the command names is a setting, such as a template, if it is no larger than this.
const MAX_SETTINGS_BYTES: usize = 1 << 20;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub(super) serve: ServeArgs,
    /// Have the tap turn on the engine's eager mode
    #[arg(long)]
    eager: bool,
    /// The process id of the night or fleet with which it must end
    #[arg(long)]
    parent: Option<i32>,
    /// Run on this host, through the MPI launcher
    #[arg(long)]
    on: Option<String>,
    /// Report to the process that was given --on
    #[arg(long)]
    is_remote: bool,
    #[command(flatten)]
    pub(super) cases: Cases,
    #[command(flatten)]
    pub start: LaunchArgs,
}

struct Job<'a> {
    args: &'a Args,
    flags: &'a [String],
    folder: &'a Path,
    secrets: Secrets,
    group: Group,
    supervisor: &'a Supervisor,
}

pub fn run(args: &Args, flags: &[String]) -> Result<Exit> {
    args.parent.map_or(Ok(()), processes::end_with_parent)?;
    let (supervisor, command) =
        (Supervisor::new()?, args.serve.commands.first().context("give --serve")?);
    let out = args.cases.options.out.as_deref().context("give --out")?;
    if let Some(host) = &args.on {
        return remote::run(args, flags, (host, out), &supervisor);
    }
    if args.is_remote {
        remote::start_heartbeat();
    }
    let claimed = folder::create(Some(&path::absolute(out)?), "runs")?;
    let (folder, secrets, group) = (&claimed.path, Secrets::of(command), Group::new()?);
    let verdict =
        Job { args, flags, folder, secrets, group, supervisor: &supervisor }.judge(command)?;
    report::publish(folder, &verdict)?;
    if args.is_remote {
        remote::send(&verdict)?;
    }
    Ok(Exit::of(verdict.verdict == Outcome::Pass))
}

impl Job<'_> {
    fn must_stop(&self) -> bool {
        self.supervisor.signal().is_some()
    }

    /// Runs a command of tpgate's, whose folder gets the command's name.
    fn tpgate(&self, name: &str, words: Vec<String>) -> Result<Result<Verdict, String>> {
        let (mut command, out) = (Command::new(self.args.start.program()?), self.folder.join(name));
        command.arg(name).args(words).arg("--out").arg(&out);
        super::server::start_outside_the_job(&mut command);
        command.envs(
            self.secrets.api_key.iter().filter(|_| env::var_os(KEY).is_none()).map(|it| (KEY, it)),
        );
        let child = self.group.spawn(supervise::with_pipes(command))?;
        Ok(supervise::verdict_of(child, &out, || self.must_stop())
            .map_err(|it| self.secrets.hide(&it)))
    }

    fn judge(&self, command: &str) -> Result<Verdict> {
        let Args { serve, cases, eager, .. } = self.args;
        let recording = self.folder.join(RECORDING);
        let mut environment = vec![("TPGATE_TAP", recording.as_path())];
        environment.extend(eager.then_some(("TPGATE_TAP_EAGER", Path::new("1"))));
        let mut parts =
            Parts { facts: self.facts(command), reproduce: self.reproduce(), ..Parts::default() };
        text::print(&text::printable(&format!("starting: {}", self.secrets.shown)));
        let mut server = Server::start(&self.group, command, &environment, self.folder)?;
        let mut failure =
            server.wait(serve.ready_timeout.unwrap_or(READY_TIMEOUT), || self.must_stop());
        let (was_ready, is_recorded) =
            (failure.is_none(), || !Recording::all_in(&recording).is_empty());
        let mut refusal = None;
        if was_ready && !self.must_stop() {
            let mut words =
                [vec![server.url.clone()], serve.probe_words(cases, self.flags)].concat();
            // The audit sees the same requests, and finds far smaller faults at less cost.
            words.extend(is_recorded().then(|| "--no-directions".to_owned()));
            match self.tpgate(PROBE, words)? {
                Ok(verdict) => parts.probe = Some(verdict),
                Err(why) => refusal = Some(why),
            }
            let is_up = self.must_stop() || server.answers(cases.options.timeout);
            let ending = server.ending().or((!is_up).then(|| "it no longer answers".to_owned()));
            failure = ending.map(|it| format!("the server died while it was probed ({it})"));
        }
        let log = server.stop(GRACE[usize::from(self.must_stop())]);
        parts.failure = failure.map(|it| format!("{it}\n{log}"));
        if let Some(why) = refusal.filter(|_| parts.failure.is_none() && !self.must_stop()) {
            // A server that answers its first request with an error has failed, and is not misused.
            parts.failure = Some(format!("the server cannot be probed: {why}\n{log}"));
        }
        if is_recorded() && !self.must_stop() {
            let is_shared = |it: &&String| {
                ["--model=", "--backend=", "--precision="].iter().any(|flag| it.starts_with(flag))
            };
            let flags = self.flags.iter().filter(is_shared).cloned();
            let words = [recording.to_string_lossy().into()].into_iter().chain(flags).collect();
            parts.audit = Some(self.tpgate(AUDIT, words)?);
        }
        if let Some(signal) = self.supervisor.signal() {
            parts.audit = parts
                .audit
                .filter(Result::is_ok)
                .or(Some(Err(format!("it was ended by {signal}"))));
            if !parts.has_own_finding() {
                bail!("it was ended by {signal}");
            }
        }
        Ok(parts.verdict(|it| self.secrets.hide(it)))
    }

    /// What may set this start of the server apart from another.
    fn facts(&self, command: &str) -> BTreeMap<String, String> {
        let mut facts = host::facts();
        facts.insert("command".to_owned(), self.secrets.shown.clone());
        let driver = files::read_text(Path::new("/proc/driver/nvidia/version")).unwrap_or_default();
        facts.extend(driver.lines().next().map(|it| ("driver".to_owned(), it.to_owned())));
        let words = command.split(|it: char| it.is_whitespace() || "='\";".contains(it));
        for word in words.filter(|it| Path::new(it).is_file() && self.secrets.shown.contains(it)) {
            let bytes = files::read_bytes(Path::new(word), MAX_SETTINGS_BYTES);
            facts.extend(bytes.map(|it| (format!("file {word}"), Digest::of(&it).to_string())));
        }
        facts
    }

    fn reproduce(&self) -> String {
        let (Args { serve, cases, .. }, own) = (self.args, env::current_exe().unwrap_or_default());
        let start = [
            invocation::program_word(&own),
            "nightly".into(),
            "--serve".into(),
            self.secrets.shown.clone(),
        ];
        let words =
            start.into_iter().chain(serve.own_words()).chain(serve.probe_words(cases, self.flags));
        Invocation::here(Vec::new()).with_setting(&text::shell_line(words))
    }
}
