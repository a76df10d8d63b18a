//! Writes down how a job was started, as shell commands that work when they are pasted anywhere.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::{host, launch, launcher_words, text::shell_word};

/// The file of a run folder that holds a [`RunCommands`].
pub const FILE: &str = "command.json";
pub const SCHEMA: u32 = 1;

/// Prefixes of the variables that decide how ranks start, beside those that a host's facts show.
const STARTUP_PREFIXES: [&str; 6] = [
    "HF_ENDPOINT",
    "OMPI_ALLOW_RUN_AS_ROOT",
    "OMPI_MCA_plm_rsh",
    "OMPI_MCA_rmaps",
    "PRTE_MCA_rmaps",
    "TPGATE_ADDRESS",
];
/// How the names of the programs that start MPI jobs begin.
const MPI_LAUNCHERS: [&str; 4] = ["mpirun", "mpiexec", "orterun", "prterun"];

/// The commands from which a failed run's `reproduce:` line is made.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunCommands {
    pub schema: u32,
    /// Runs the same job again, into a new run folder.
    pub rerun: String,
    /// Starts the same `tpgate` with the same environment. Its arguments follow. It is `None` if
    /// `tpgate replay` could not show this run's fault.
    pub tpgate: Option<String>,
}

/// A command with its working folder and environment.
pub struct Invocation {
    pub folder: PathBuf,
    pub environment: Vec<(String, String)>,
    pub words: Vec<String>,
}

/// Names a program by its file name if `PATH` leads to it, and otherwise by its path.
pub fn program_word(program: &Path) -> String {
    let (name, paths) = (program.file_name().unwrap_or_default(), env::var_os("PATH"));
    let found = env::split_paths(&paths.unwrap_or_default())
        .map(|folder| folder.join(name))
        .find(|candidate| candidate.is_file());
    let is_found = found.is_some_and(|found| {
        found.is_absolute() && found.canonicalize().ok() == program.canonicalize().ok()
    });
    if is_found { name.to_string_lossy().into() } else { program.to_string_lossy().into() }
}

/// Removes `--out`, since a run folder is never written twice.
pub fn without_out(words: &[String]) -> Vec<String> {
    let (mut words, mut kept) = (words.iter().cloned(), Vec::new());
    while let Some(word) = words.next() {
        match word.as_str() {
            "--out" => drop(words.next()),
            // A prompt may look like a flag.
            "--prompt" => kept.extend([word].into_iter().chain(words.next())),
            _ if word.starts_with("--out=") => {}
            _ => kept.push(word),
        }
    }
    kept
}

/// Whether a variable is on the list of those whose values a run folder holds.
fn is_recorded(name: &str, value: &str) -> bool {
    let starts_ranks = STARTUP_PREFIXES.iter().any(|start| name.starts_with(start));
    host::may_be_shown(name, value) || starts_ranks && !host::is_secret(name, value)
}

fn parent_of(process: &Path) -> Option<PathBuf> {
    let status = fs::read_to_string(process.join("stat")).ok()?;
    Some(Path::new("/proc").join(status.rsplit_once(')')?.1.split_whitespace().nth(1)?))
}

impl Invocation {
    /// Reads how a process was started from its folder under `/proc`. That has the environment as
    /// it was before the process changed it.
    fn of(process: &Path) -> Self {
        let list = |name| -> Vec<String> {
            let bytes = fs::read(process.join(name)).unwrap_or_default();
            String::from_utf8_lossy(&bytes).split_terminator('\0').map(str::to_owned).collect()
        };
        let variable = |pair: &String| pair.split_once('=').map(|(a, b)| (a.into(), b.into()));
        Self {
            folder: fs::read_link(process.join("cwd")).unwrap_or_else(|_| ".".into()),
            environment: list("environ").iter().filter_map(variable).collect(),
            words: list("cmdline"),
        }
    }

    /// Another command in this process's folder and environment.
    pub fn here(words: Vec<String>) -> Self {
        Self { words, ..Self::of(Path::new("/proc/self")) }
    }

    /// The `mpirun` that started this process with these arguments, if it is on this host.
    fn of_mpirun(arguments: &[String]) -> Option<Self> {
        let ancestors =
            std::iter::successors(parent_of(Path::new("/proc/self")), |it| parent_of(it));
        let mpirun = ancestors.map(|process| Self::of(&process)).find(|ancestor| {
            let name = ancestor.words.first().and_then(|program| program.rsplit('/').next());
            name.is_some_and(|name| MPI_LAUNCHERS.iter().any(|known| name.starts_with(known)))
        })?;
        // A script between the two may have chosen the arguments, `--out` among them.
        (0..=mpirun.words.len())
            .any(|at| mpirun.words[at..].starts_with(arguments))
            .then_some(mpirun)
    }

    /// The command that started the job of which this process is a rank, or else one like it.
    pub fn of_own_job(tpgate: &Path, arguments: &[String]) -> Self {
        let own = program_word(tpgate);
        let start = match launch::launched() {
            None => vec![own],
            Some(job) => match Self::of_mpirun(arguments) {
                Some(mpirun) => return mpirun,
                None if job.is_slurm() => {
                    vec!["srun".into(), "-n".into(), job.world.to_string(), own]
                }
                None => {
                    let launcher = program_word(&tpgate.with_file_name("tpgate-launch"));
                    vec![launcher, "-n".into(), job.world.to_string()]
                }
            },
        };
        Self::here([&start, arguments].concat())
    }

    /// The assignments that go before a command, each with a space after it.
    fn assignments(&self) -> String {
        // The `NVIDIA_` variables act only when a container starts, and can be very long.
        let matters = |(name, value): &&(String, String)| {
            is_recorded(name, value) && !name.starts_with("NVIDIA_") && shell_word(name) == *name
        };
        let kept: std::collections::BTreeMap<_, _> =
            self.environment.iter().filter(matters).cloned().collect();
        kept.iter().map(|(name, value)| format!("{name}={} ", shell_word(value))).collect()
    }

    /// A shell command that runs `line` in its folder, and with its recorded variables.
    pub fn with_setting(&self, line: &str) -> String {
        format!(
            "(cd {} && {}{line})",
            shell_word(&self.folder.to_string_lossy()),
            self.assignments()
        )
    }

    pub fn commands(&self, tpgate: &Path) -> RunCommands {
        let (words, assignments) = (without_out(&self.words), self.assignments());
        let words = launcher_words::quote(&words, tpgate, is_recorded);
        RunCommands {
            schema: SCHEMA,
            rerun: self.with_setting(&words.join(" ")),
            tpgate: Some(assignments + &shell_word(&program_word(tpgate))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn commands(words: &str, environment: &[(&str, &str)]) -> RunCommands {
        let invocation = Invocation {
            folder: "/my work".into(),
            environment: environment.iter().map(|&(a, b)| (a.into(), b.into())).collect(),
            words: words.split(' ').map(str::to_owned).collect(),
        };
        invocation.commands(Path::new("/not/on/the/path/gate"))
    }

    #[test]
    fn a_rerun_has_the_folder_and_the_settings_but_not_the_run_folder() {
        let environment = [("NCCL_ALGO", "a b"), ("HOME", "/"), ("OMPI_ALLOW_RUN_AS_ROOT", "1")];
        let made = commands("mpirun tpgate --out a --prompt --out : tpgate --out=a", &environment);
        let settings = "NCCL_ALGO='a b' OMPI_ALLOW_RUN_AS_ROOT=1";
        let wanted = format!("(cd '/my work' && {settings} mpirun tpgate --prompt --out : tpgate)");
        assert_eq!(made.rerun, wanted);
        assert_eq!(made.tpgate.unwrap(), format!("{settings} /not/on/the/path/gate"));
    }

    #[test]
    fn only_a_recorded_variable_has_its_value_stored() {
        let environment = [("NCCL_KEY", "hush"), ("HF_ENDPOINT", "https://me:hush@mirror")];
        assert_eq!(
            commands(
                "m -x GH_PAT=hush -x NCCL_ALGO=Ring -x UCX_A=x://me:hush@y gate",
                &environment
            )
            .rerun,
            "(cd '/my work' && m -x GH_PAT=\"$GH_PAT\" -x 'NCCL_ALGO=Ring' -x UCX_A=\"$UCX_A\" gate)"
        );
    }
}
