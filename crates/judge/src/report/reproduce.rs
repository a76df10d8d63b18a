//! Chooses the command that reproduces a failure.

use std::path::{self, Path};

use tpgate_base::{
    invocation::{self, RunCommands},
    text::shell_line,
};
use tpgate_evidence::{Evidence, FindingKind, folder::Header, rank_log::RankLog};

use crate::verdict::{Outcome, Verdict};

/// The commands that the run stored. A run that is unfinished, or is from an earlier release, has
/// only its ranks' arguments.
fn commands(header: &Header) -> RunCommands {
    header.commands.clone().unwrap_or_else(|| {
        let launch = ["tpgate-launch", "-n", &header.world.to_string()].map(str::to_owned);
        let rerun =
            shell_line(launch.into_iter().chain(invocation::without_out(&header.arguments)));
        RunCommands { schema: invocation::SCHEMA, rerun, tpgate: Some("tpgate".to_owned()) }
    })
}

/// The arguments of `tpgate replay`, if the cause is in work that one process can do again.
fn replay_arguments(verdict: &Verdict, folder: &Path, evidence: &Evidence) -> Option<String> {
    use FindingKind::{WrongCheckpoint, WrongPartial, WrongShard};
    let cause = verdict.findings.first()?;
    let replayable = matches!(cause.kind?, WrongCheckpoint | WrongShard | WrongPartial);
    let rank = *cause.ranks.first().filter(|_| replayable)?;
    let folder = path::absolute(folder).ok()?;
    let hello = RankLog::of(evidence.journals.iter().find(|journal| journal.rank == rank)?).hello?;
    // Left to choose, `replay` would take a GPU for a run that was told to use the CPU.
    let backend = hello
        .why
        .is_none()
        .then(|| format!(" --backend {}", shell_line([hello.backend.to_string()])));
    let words = shell_line(["replay", &folder.to_string_lossy(), "--rank", &rank.to_string()]);
    Some(words + &backend.unwrap_or_default())
}

/// It is `tpgate replay` where that can show the fault, and otherwise the whole job again.
pub fn command(
    verdict: &Verdict,
    folder: &Path,
    header: &Header,
    evidence: &Evidence,
) -> Option<String> {
    (verdict.verdict != Outcome::Pass).then(|| {
        let RunCommands { rerun, tpgate, .. } = commands(header);
        let replay = tpgate.zip(replay_arguments(verdict, folder, evidence));
        replay.map_or(rerun, |(tpgate, words)| format!("{tpgate} {words}"))
    })
}
