//! `--serve`, with which a night or a fleet judges the user's own server.
//!
//! Each start of a server has a `tpgate-launch` of its own, which outlives a killed night for long
//! enough to end the server.

mod job;
mod merged;
mod remote;
mod secrets;
mod server;

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tpgate_manifest::options::{Cases, duration};

pub use self::{
    job::{Args as JobArgs, run as run_job},
    merged::{JUDGED_BY, START},
    secrets::Secrets,
};
use crate::{command::LaunchArgs, path_argument};

/// The hidden command that starts one server, and judges it.
pub const JOB: &str = "serve-job";
const PORT: &str = "{port}";
/// The flags of `run` that `probe` has too.
const FLAGS: [&str; 7] = [
    "--model",
    "--world",
    "--backend",
    "--precision",
    "--kv-cache-dtype",
    "--timeout",
    "--duration",
];

#[derive(clap::Args)]
#[command(next_help_heading = "Judging your own server")]
pub struct ServeArgs {
    /// A shell command that starts a server on {port}, to be probed and audited in place of tpgate's own ranks; a night takes several
    #[arg(long = "serve", value_name = "COMMAND", requires = "model")]
    pub commands: Vec<String>,
    /// How long the server may take to answer its first request [default: 30m]
    #[arg(long, value_name = "TIME", value_parser = duration, requires = "commands")]
    ready_timeout: Option<Duration>,
    /// How many tokens the probe sends and asks for [default: 7000]
    #[arg(long, value_name = "N", requires = "commands", value_parser = clap::value_parser!(u32).range(1000..=1_000_000))]
    tokens: Option<u32>,
    /// The server's name for the model, if it has several
    #[arg(long, value_name = "NAME", requires = "commands")]
    served_model: Option<String>,
    /// It decides the prompts, which are the same for all servers [default: a new one each time]
    #[arg(long, value_name = "N", requires = "commands")]
    seed: Option<u64>,
}

impl ServeArgs {
    pub fn is_used(&self) -> bool {
        !self.commands.is_empty()
    }

    /// Refuses what would have no effect on a server. `flags` are the given ones of `run`.
    pub fn check(&self, flags: &[String]) -> Result<()> {
        let mut names = flags.iter().filter_map(|it| it.split('=').next());
        if let Some(flag) = names.find(|it| !FLAGS.contains(it)) {
            bail!(
                "{flag} is for tpgate's own ranks, so leave it out; with --serve, give any of {}",
                FLAGS.join(", ")
            );
        }
        ensure!(
            self.commands.iter().all(|it| it.contains(PORT)),
            "--serve has no {PORT}, so the server would not be found; write it as in 'vllm serve MODEL --port {PORT}'"
        );
        Ok(())
    }

    /// Gives it a seed, unless it has one.
    pub fn choose_seed(&mut self) {
        self.seed.get_or_insert(jiff::Timestamp::now().as_microsecond() as u32 as u64);
    }

    /// The flags that do not go on to the probe.
    fn own_words(&self) -> Option<String> {
        self.ready_timeout.map(|it| format!("--ready-timeout={}", it.as_secs_f64()))
    }

    /// The manifests and the flags that go on to the probe.
    fn probe_words(&self, cases: &Cases, flags: &[String]) -> Vec<String> {
        let own = [
            self.tokens.map(|it| format!("--tokens={it}")),
            self.served_model.as_ref().map(|it| format!("--served-model={it}")),
            self.seed.map(|it| format!("--seed={it}")),
        ];
        let manifests = cases.manifests.iter().map(|it| path_argument(it));
        manifests.chain(flags.iter().cloned()).chain(own.into_iter().flatten()).collect()
    }

    /// What decides a night's results, apart from its seed and its secrets.
    pub fn settings(&self) -> String {
        format!("{:?} {:?} {:?}", self.ready_timeout, self.tokens, self.served_model)
    }

    /// The command line of the job for one of the commands, without its `--out`.
    pub fn job_argv(
        &self,
        command: &str,
        (cases, start): (&Cases, &LaunchArgs),
        flags: &[String],
    ) -> Result<Vec<String>> {
        let own = std::env::current_exe().context("tpgate-launch cannot find its own file")?;
        let mut argv = vec![own.to_string_lossy().into(), JOB.into(), format!("--serve={command}")];
        argv.extend(self.own_words());
        argv.push(format!("--tpgate={}", start.program()?.display()));
        Ok([argv, self.probe_words(cases, flags)].concat())
    }
}
