//! Builds the command line that starts the ranks, for Open MPI, MPICH or Slurm.

use std::{
    env, fs,
    os::unix::fs::MetadataExt,
    path::PathBuf,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use tpgate_base::{invocation, launch::MpiFlavor};
use tpgate_manifest::options::{BackendChoice, Options};

use super::{hostfile::Hosts, slurm};

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Launcher {
    Openmpi,
    Mpich,
    /// srun
    Slurm,
}

/// How ranks are started.
#[derive(clap::Args)]
#[command(next_help_heading = "Starting ranks")]
pub struct LaunchArgs {
    /// The hosts to run on, as Open MPI, MPICH, Slurm, PBS or Grid Engine lists them
    #[arg(long, value_name = "FILE")]
    hostfile: Option<PathBuf>,
    /// The hosts to run on, in place of a hostfile
    #[arg(long, value_name = "NAME:N,…", conflicts_with = "hostfile")]
    hosts: Option<String>,
    /// The launcher to use [default: that of the MPI that tpgate was built against]
    #[arg(long, ignore_case = true)]
    launcher: Option<Launcher>,
    /// An extra argument for the launcher; may be repeated
    #[arg(long, value_name = "ARG", allow_hyphen_values = true)]
    launcher_arg: Vec<String>,
    /// The tpgate program, at the same path on every host [default: next to tpgate-launch]
    #[arg(long, value_name = "PATH")]
    pub tpgate: Option<PathBuf>,
    /// Print the launcher's command and start nothing
    #[arg(long)]
    pub dry_run: bool,
    /// The MPI that tpgate was built against.
    #[arg(skip)]
    pub mpi: MpiFlavor,
}

/// The prefixes of the environment variables that Open MPI is told to forward to other hosts. MPICH
/// and Slurm forward all variables by themselves.
const FORWARDED_PREFIXES: &[&str] = &[
    "CUBLAS_",
    "CUDA_DEVICE_ORDER",
    "CUDA_VISIBLE_DEVICES",
    "HF_",
    "LD_LIBRARY_PATH",
    "NCCL_",
    "RUST_LOG",
    "TPGATE_LIST_GPUS",
    "TPGATE_ROTATE_GPUS",
    "TPGATE_SPARE_MEMORY",
    "TPGATE_TENSOR_CORE_ATTENTION",
    "TPGATE_THREADS",
    "TRANSFORMERS_OFFLINE",
    "UCX_",
    "XDG_CACHE_HOME",
];
/// These are forwarded too, in upper or lower case.
const PROXY_VARIABLES: [&str; 4] = ["ALL_PROXY", "HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY"];

fn is_forwarded(name: &str) -> bool {
    // Slurm gives each host its own list of GPUs.
    let is_set_by_slurm = name == "CUDA_VISIBLE_DEVICES" && env::var_os("SLURM_JOB_ID").is_some();
    (FORWARDED_PREFIXES.iter().any(|start| name.starts_with(start)) && !is_set_by_slurm)
        || PROXY_VARIABLES.contains(&name.to_uppercase().as_str())
}

/// MPICH's launcher, Hydra, can crash when a rank dies and take the other ranks with it at once.
/// This shell wrapper keeps a dead rank's connection to Hydra open for a second, so that the
/// collector sees which rank died first.
const DELAY_EXIT_SCRIPT: &str = r#""$0" "$@"; code=$?; [ $code -le 2 ] || sleep 1; exit $code"#;

impl Launcher {
    /// Returns the first of its usual programs whose `--version` output has one of its markers. The
    /// name is not enough, because on Debian `mpirun` can belong to either MPI.
    fn find_program(self) -> Result<&'static str> {
        let (names, markers, package): (&[&str], &[&str], _) = match self {
            Self::Openmpi => {
                (&["mpirun", "mpirun.openmpi", "mpiexec"], &["Open MPI", "OpenRTE"], "openmpi-bin")
            }
            Self::Mpich => (&["mpiexec", "mpiexec.mpich", "mpiexec.hydra"], &["HYDRA"], "mpich"),
            Self::Slurm => (&["srun"], &["slurm"], "slurm-client"),
        };
        let has_marker = |name: &&&str| {
            let version = Command::new(name).arg("--version").stdin(Stdio::null()).output();
            version.is_ok_and(|version| {
                markers.iter().any(|it| String::from_utf8_lossy(&version.stdout).contains(it))
            })
        };
        names.iter().find(has_marker).copied().with_context(|| {
            format!("no `{}` of {} is on the PATH; install {package}", names[0], markers[0])
        })
    }
}

/// Writes the ranks' hosts in the form `a:2,b:2`.
fn hosts_with_counts(rank_hosts: &[String]) -> String {
    let hosts = rank_hosts.chunk_by(|a, b| a == b);
    Vec::from_iter(hosts.map(|same| format!("{}:{}", same[0], same.len()))).join(",")
}

impl LaunchArgs {
    /// The flags that change how ranks are started, as text to compare between invocations.
    pub fn launcher_settings(&self) -> String {
        format!("{:?} {:?}", self.launcher, self.launcher_arg)
    }

    pub fn hosts(&self) -> Result<Hosts> {
        if let Some(list) = &self.hosts {
            return Hosts::parse_list(list).context("--hosts");
        }
        Ok(self.hostfile.as_deref().map(Hosts::read).transpose()?.unwrap_or_default())
    }

    /// Each rank's host, after rotating the hosts by `rotation`. It is empty if the launcher is left
    /// to place the ranks.
    pub fn rank_hosts(
        &self,
        hosts: &Hosts,
        options: &Options,
        world: usize,
        rotation: usize,
    ) -> Vec<String> {
        let is_open = hosts.slots().is_none() && !self.is_placed_by_hand();
        let needs_gpus = options.backend != BackendChoice::Cpu;
        let allocated = (is_open && needs_gpus).then(|| slurm::slots_with_gpus(world)).flatten();
        allocated.as_ref().unwrap_or(hosts).assign(world, rotation)
    }

    fn is_placed_by_hand(&self) -> bool {
        let parts = ["host", "file", "node", "map-by", "distribution", "ppn"];
        self.launcher_arg.iter().any(|word| {
            let is_short = ["-H", "-f", "-N", "-m", "-w"].iter().any(|flag| {
                word.strip_prefix(flag).is_some_and(|rest| !rest.starts_with(char::is_alphabetic))
            });
            is_short || parts.iter().any(|part| word.contains(part))
        })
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
    pub fn is_local(&self, rank_hosts: &[String]) -> bool {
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
        let names_hosts = self.launcher_arg.iter().any(|word| {
            word.contains("host") || word.contains("file") || ["-H", "-f"].contains(&&**word)
        });
        rank_hosts.iter().all(here) && !allocated && !names_hosts
    }

    fn launcher(&self) -> Launcher {
        self.launcher.unwrap_or(match self.mpi {
            MpiFlavor::OpenMpi => Launcher::Openmpi,
            MpiFlavor::Mpich => Launcher::Mpich,
        })
    }

    /// Like [`Self::argv`], but for a `tpgate-launch` that starts this job alone, on the same hosts.
    pub fn relaunch_argv(
        &self,
        world: usize,
        rank_hosts: &[String],
        variables: &[&str],
    ) -> Result<Vec<String>> {
        let mut argv =
            vec![invocation::program_word(&env::current_exe()?), "-n".into(), world.to_string()];
        let mut add = |flag: &str, value: String| argv.extend([flag.to_owned(), value]);
        if !rank_hosts.is_empty() {
            add("--hosts", hosts_with_counts(rank_hosts));
        }
        if self.tpgate.is_some() {
            add("--tpgate", self.program()?.to_string_lossy().into());
        }
        Ok([argv, self.launcher_flags(variables)].concat())
    }

    /// The flags that give another `tpgate-launch` this one's launcher, and forward some variables.
    pub fn launcher_flags(&self, variables: &[&str]) -> Vec<String> {
        let forwarded = variables.iter().filter(|_| self.launcher() == Launcher::Openmpi);
        let words = forwarded
            .flat_map(|&name| ["-x", name])
            .chain(self.launcher_arg.iter().map(String::as_str));
        let own =
            self.launcher.into_iter().flat_map(|it| ["--launcher".to_owned(), it.to_string()]);
        own.chain(words.map(|word| format!("--launcher-arg={word}"))).collect()
    }

    /// Returns the command line up to tpgate's own arguments. `variables` names the environment
    /// variables that are set for this job alone.
    pub fn argv(
        &self,
        world: usize,
        rank_hosts: &[String],
        variables: &[&str],
    ) -> Result<Vec<String>> {
        let program = self.program()?.to_string_lossy().into();
        Ok([self.launcher_argv(world, rank_hosts, variables)?, vec![program]].concat())
    }

    /// The same, up to the program.
    pub fn launcher_argv(
        &self,
        world: usize,
        rank_hosts: &[String],
        variables: &[&str],
    ) -> Result<Vec<String>> {
        let slurm::Step { prefix: mut argv, binds_gpus } =
            slurm::Step::new(rank_hosts, &self.launcher_arg);
        let mut add = |more: &[&str]| argv.extend(more.iter().map(|word| (*word).to_owned()));
        let launcher = self.launcher();
        add(&[launcher.find_program()?, "-n", &world.to_string()]);
        match launcher {
            Launcher::Openmpi => {
                // With two ranks, Open MPI would bind each to one core. tpgate divides the cores
                // itself.
                add(&["--oversubscribe", "--bind-to", "none"]);
                if fs::metadata("/proc/self").is_ok_and(|own| own.uid() == 0) {
                    add(&["--allow-run-as-root"]);
                }
                if !rank_hosts.is_empty() {
                    // `seq` keeps the hosts in the order given. Mapping by slot would always put
                    // mpirun's own host first.
                    add(&["--host", &rank_hosts.join(","), "--map-by", "seq"]);
                }
                variables.iter().for_each(|name| add(&["-x", name]));
                let set = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
                set.filter(|name| is_forwarded(name)).for_each(|name| add(&["-x", &name]));
            }
            Launcher::Mpich => {
                // Hydra would kill every rank the moment one dies, which hides the first.
                add(&["-disable-auto-cleanup"]);
                if !rank_hosts.is_empty() {
                    add(&["-hosts", &hosts_with_counts(rank_hosts)]);
                }
            }
            Launcher::Slurm => {
                let plugin =
                    if self.mpi == MpiFlavor::OpenMpi { "--mpi=pmix" } else { "--mpi=pmi2" };
                add(&[plugin, "--kill-on-bad-exit=0", "--export=ALL"]);
                if binds_gpus {
                    add(&["--gpu-bind=none"]);
                }
                if !rank_hosts.is_empty() {
                    let nodes = format!("--nodelist={}", rank_hosts.join(","));
                    add(&["--distribution=arbitrary", &nodes]);
                }
            }
        }
        argv.extend(self.launcher_arg.iter().cloned());
        if launcher == Launcher::Mpich {
            argv.extend(["sh", "-c", DELAY_EXIT_SCRIPT].map(str::to_owned));
        }
        Ok(argv)
    }
}
