//! The command line of each tool that can start ranks.

use std::{
    env,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use tpgate_base::launch::MpiFlavor;
use tpgate_collector::CollectorAddress;

use super::hostfile::Hosts;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Launcher {
    Openmpi,
    Mpich,
    /// srun
    Slurm,
}

/// How ranks are started.
#[derive(clap::Args)]
#[command(next_help_heading = "Starting ranks")]
pub struct Start {
    /// Where to start them: lines of `name slots=N` or `name:N`
    #[arg(long, value_name = "FILE")]
    hostfile: Option<PathBuf>,
    /// What starts them [default: the launcher of the MPI that tpgate was built against]
    #[arg(long, ignore_case = true)]
    launcher: Option<Launcher>,
    /// One more argument for the launcher; may be repeated
    #[arg(long, value_name = "ARG", allow_hyphen_values = true)]
    launcher_arg: Vec<String>,
    /// The tpgate program, at the same path on every host [default: the one beside this]
    #[arg(long, value_name = "PATH")]
    pub tpgate: Option<PathBuf>,
    /// Print the launcher's command and start nothing
    #[arg(long)]
    pub dry_run: bool,
    /// The MPI that tpgate was built against.
    #[arg(skip)]
    pub mpi: MpiFlavor,
}

/// Variables that ranks on other hosts need too. MPICH and Slurm pass on all by themselves.
const SHARED: [&str; 6] =
    ["HF_", "LD_LIBRARY_PATH", "NCCL_", "RUST_LOG", "TPGATE_THREADS", "TRANSFORMERS_OFFLINE"];

/// Hydra can itself crash on a rank's death, and take the rest along at once. This shell holds a
/// dead rank's line to Hydra open until the keeper has seen who was first.
const LINGER: &str = r#""$0" "$@"; code=$?; [ $code -le 2 ] || sleep 1; exit $code"#;

/// The first of these programs whose version has `mark`. Debian lets either MPI own `mpirun`.
fn find(names: &[&'static str], mark: &[&str], package: &str) -> Result<&'static str> {
    let is_it = |name: &&&str| {
        let version = Command::new(name).arg("--version").stdin(Stdio::null()).output();
        version.is_ok_and(|version| {
            mark.iter().any(|mark| String::from_utf8_lossy(&version.stdout).contains(mark))
        })
    };
    names.iter().find(is_it).copied().with_context(|| {
        format!("no `{}` of {} is on the PATH; install {package}", names[0], mark[0])
    })
}

/// `a:2,b:2`.
fn counted(seats: &[String]) -> String {
    seats
        .chunk_by(|a, b| a == b)
        .map(|same| format!("{}:{}", same[0], same.len()))
        .collect::<Vec<_>>()
        .join(",")
}

impl Start {
    pub fn hosts(&self) -> Result<Hosts> {
        Ok(self.hostfile.as_deref().map(Hosts::read).transpose()?.unwrap_or_default())
    }

    pub fn program(&self) -> Result<PathBuf> {
        let program = match &self.tpgate {
            Some(path) => std::path::absolute(path)?,
            None => env::current_exe()?.with_file_name("tpgate"),
        };
        ensure!(
            program.is_file(),
            "{}: no such program; name tpgate with --tpgate",
            program.display()
        );
        Ok(program)
    }

    /// Whether every rank is sure to start on this host.
    pub fn is_local(&self, seats: &[String]) -> bool {
        let here = |name: &String| {
            ["localhost", "127.0.0.1", &tpgate_base::host::name()].contains(&name.as_str())
        };
        let allocated = match env::var("SLURM_JOB_NODELIST") {
            Ok(nodes) => !here(&nodes),
            Err(_) => {
                self.launcher == Some(Launcher::Slurm)
                    || ["PBS_NODEFILE", "LSB_HOSTS", "PE_HOSTFILE"]
                        .iter()
                        .any(|name| env::var_os(name).is_some())
            }
        };
        let placed_by_hand = self.launcher_arg.iter().any(|word| {
            word.contains("host") || word.contains("file") || ["-H", "-f"].contains(&&**word)
        });
        seats.iter().all(here) && !allocated && !placed_by_hand
    }

    /// Everything before tpgate's own arguments. `variables` are set for this job alone.
    pub fn words(&self, world: usize, seats: &[String], variables: &[&str]) -> Result<Vec<String>> {
        let built_for_open_mpi = self.mpi == MpiFlavor::OpenMpi;
        let own = if built_for_open_mpi { Launcher::Openmpi } else { Launcher::Mpich };
        let (count, mut words) = (world.to_string(), Vec::new());
        let mut add = |more: &[&str]| words.extend(more.iter().map(|word| (*word).to_owned()));
        let launcher = self.launcher.unwrap_or(own);
        match launcher {
            Launcher::Openmpi => {
                let program = find(
                    &["mpirun", "mpirun.openmpi", "mpiexec"],
                    &["Open MPI", "OpenRTE"],
                    "openmpi-bin",
                )?;
                // Open MPI would hold each of two ranks to one core; tpgate divides the cores itself.
                add(&[program, "-n", &count, "--oversubscribe", "--bind-to", "none"]);
                if Path::new("/proc/self")
                    .metadata()
                    .is_ok_and(|own| std::os::unix::fs::MetadataExt::uid(&own) == 0)
                {
                    add(&["--allow-run-as-root"]);
                }
                if !seats.is_empty() {
                    // In the order given: by slot, the host that mpirun is on would always come first.
                    add(&["--host", &seats.join(","), "--map-by", "seq"]);
                }
                let set = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
                let shared: Vec<String> =
                    set.filter(|name| SHARED.iter().any(|start| name.starts_with(start))).collect();
                let names = CollectorAddress::VARIABLES
                    .iter()
                    .chain(variables)
                    .copied()
                    .chain(shared.iter().map(String::as_str));
                names.for_each(|name| add(&["-x", name]));
            }
            Launcher::Mpich => {
                let program =
                    find(&["mpiexec", "mpiexec.mpich", "mpiexec.hydra"], &["HYDRA"], "mpich")?;
                // Hydra would kill every rank the moment one dies, which hides the first.
                add(&[program, "-n", &count, "-disable-auto-cleanup"]);
                if !seats.is_empty() {
                    add(&["-hosts", &counted(seats)]);
                }
            }
            Launcher::Slurm => {
                let plugin = if built_for_open_mpi { "--mpi=pmix" } else { "--mpi=pmi2" };
                add(&[
                    find(&["srun"], &["slurm"], "slurm-client")?,
                    "-n",
                    &count,
                    plugin,
                    "--kill-on-bad-exit=0",
                    "--export=ALL",
                ]);
                if !seats.is_empty() {
                    add(&["--distribution=arbitrary", &format!("--nodelist={}", seats.join(","))]);
                }
            }
        }
        words.extend(self.launcher_arg.iter().cloned());
        if launcher == Launcher::Mpich {
            words.extend(["sh", "-c", LINGER].map(str::to_owned));
        }
        words.push(self.program()?.to_string_lossy().into());
        Ok(words)
    }
}
