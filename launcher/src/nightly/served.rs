//! The jobs of a night with `--serve`, which has one for each command.

use std::{
    collections::BTreeSet,
    fs,
    os::unix::process::CommandExt,
    path::Path,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, bail};
use tpgate_base::{
    refusal::{Refusal, RefusalKind},
    text::{printable, shorten},
};
use tpgate_judge::verdict::{Comparison, Outcome, Verdict};
use tpgate_manifest::Manifest;

use super::{
    Args, NightRunner,
    diagnose::Diagnosis,
    last_good,
    night::{Entry, State},
};
use crate::{
    serve::{START, Secrets},
    supervise,
};

/// The tap's fact that says whether the engine was `compiled` or `eager`.
const MODE: &str = "mode";

/// The jobs, and the manifests whose cases the probe sends too.
pub fn jobs(args: &Args) -> Result<(Vec<Entry>, Vec<Manifest>)> {
    // A server may take many minutes to start, so a mistake in these is found first.
    let paths = &args.cases.manifests;
    let manifests = if paths.is_empty() { Vec::new() } else { tpgate_manifest::load_all(paths)? };
    let (mut plan, model) =
        (Command::new(args.start.program()?), args.cases.options.model.as_deref());
    let done =
        plan.args(["plan", "--world=1"]).args(model.map(|it| format!("--model={it}"))).output()?;
    if let Some(why) =
        String::from_utf8_lossy(&done.stderr).lines().find_map(|it| it.strip_prefix("error: "))
    {
        bail!("--model: {why}");
    }
    let entry = |(at, command): (usize, &String)| Entry {
        name: format!("server-{}", at + 1),
        serve: Some((at, Secrets::of(command).shown)),
        selected: vec![START.to_owned()],
        ..Entry::default()
    };
    Ok((args.serve.commands.iter().enumerate().map(entry).collect(), manifests))
}

impl NightRunner<'_> {
    /// Runs the command with this index into `out`.
    pub(super) fn serve(
        &self,
        index: usize,
        is_eager: bool,
        out: &Path,
    ) -> Result<Result<Verdict, Refusal>> {
        let Args { serve, cases, start, .. } = self.args;
        let argv = serve.job_argv(&serve.commands[index], (cases, start), &self.flags)?;
        let mut command = Command::new(&argv[0]);
        command.args(&argv[1..]).args(is_eager.then_some("--eager")).arg("--out").arg(out);
        // It has its own process group, so that it outlives a SIGKILL that is sent to this one's.
        command
            .arg(format!("--parent={}", std::process::id()))
            .stdin(Stdio::null())
            .process_group(0);
        let child =
            supervise::with_pipes(command).spawn().context("cannot start another tpgate-launch")?;
        let verdict = supervise::verdict_of(child, out, || self.stop_reason().is_some());
        if verdict.is_err() {
            // No night would list this folder, so `--keep` would never delete its recording.
            let _ = fs::remove_dir_all(out);
        }
        Ok(verdict.map_err(|why| RefusalKind::Environment.because(why)))
    }
}

/// Finds out whether a failure needs the compiled code. `rerun(is_eager)` starts the server again.
/// It also returns what the eager run found, if that is something else.
pub fn diagnose(
    first: &Verdict,
    mut rerun: impl FnMut(bool) -> Result<Option<Verdict>>,
) -> Result<(Option<Diagnosis>, Option<String>)> {
    let is_eager = |it: &Verdict| it.facts().get(MODE).map(|it| it == "eager");
    let check = |it: &Verdict| it.findings.first().map(|it| it.check);
    // Only the tap can turn eager mode on, and tell that it is on.
    let Some(was_eager) = is_eager(first) else { return Ok((None, None)) };
    let Some(eager) = rerun(true)? else { return Ok((None, None)) };
    let cause = |it: &Verdict| it.findings.first().map(|it| it.cause().to_owned());
    let found = cause(&eager).filter(|it| Some(it) != cause(first).as_ref());
    let diagnosis = match (check(&eager) == check(first), is_eager(&eager)) {
        (true, Some(true)) => Some(Diagnosis::FailsInEagerMode),
        _ if was_eager => Some(Diagnosis::Flaky),
        (_, Some(true)) if eager.verdict == Outcome::Pass => rerun(false)?.map(|again| {
            if check(&again) == check(first) {
                Diagnosis::NeedsCompiledCode
            } else {
                Diagnosis::Flaky
            }
        }),
        _ => None,
    };
    Ok((diagnosis, found))
}

/// The servers' results, and the facts in which they differ.
pub fn side_by_side(jobs: &[Entry]) -> Option<Comparison> {
    jobs.get(1)?.serve.as_ref()?;
    let row = |label: &str, cell: &dyn Fn(&Entry) -> String| {
        (label.to_owned(), Vec::from_iter(jobs.iter().map(cell)))
    };
    let mut cases = Vec::new();
    for score in jobs.iter().flat_map(|it| &it.cases) {
        cases.extend((!cases.contains(&&score.name)).then_some(&score.name));
    }
    let result = |job: &Entry, case: &String| match job
        .cases
        .iter()
        .find(|it| it.name == *case)
        .map(|it| (it.verdict, it.error_over_bound))
    {
        Some((Outcome::Pass, Some(ratio))) => format!("pass, at {ratio} of its bound"),
        Some((Outcome::Pass, None)) => "pass".to_owned(),
        Some((Outcome::Fail, _)) => "FAIL".to_owned(),
        _ => "not run".to_owned(),
    };
    let mut rows =
        Vec::from_iter(cases.into_iter().map(|case| row(case, &|job| result(job, case))));
    for fact in BTreeSet::from_iter(jobs.iter().flat_map(|it| it.facts.keys())) {
        let own = row(fact, &|job| job.facts.get(fact).cloned().unwrap_or("unset".to_owned()));
        rows.extend(own.1.iter().any(|it| *it != own.1[0]).then_some(own));
    }
    Some(Comparison { names: jobs.iter().map(|it| it.name.clone()).collect(), rows })
}

/// Says of each later server whether it could take the first one's place, and how the two differ.
pub fn upgrades(jobs: &[Entry]) -> Vec<String> {
    let Some((old, later)) = jobs.split_first().filter(|it| it.0.serve.is_some()) else {
        return Vec::new();
    };
    let of_one = |new: &Entry| {
        let has = |job: &Entry, case: &str, outcome| {
            job.cases.iter().any(|it| it.name == case && it.verdict == outcome)
        };
        let lost = old
            .cases
            .iter()
            .filter(|it| it.verdict == Outcome::Pass && !has(new, &it.name, Outcome::Pass));
        let lost = shorten(&printable(&Vec::from_iter(lost.map(|it| &*it.name)).join(", ")), 200);
        let answer = match new.state {
            State::Pass if lost.is_empty() => "it is safe, as far as the checks can see".to_owned(),
            State::Pass => format!("it passes, but was not judged on {lost}"),
            State::Fail if lost.is_empty() => {
                "it fails, but in no case that the first one passes".to_owned()
            }
            State::Fail => format!("it is NOT safe, and does not pass {lost}"),
            State::Pending | State::NotRun => "it was not judged".to_owned(),
        };
        let lines = [answer].into_iter().chain(last_good::fact_changes(new, old));
        Vec::from_iter(lines.map(|it| format!("{} in place of {}: {it}", new.name, old.name)))
    };
    later.iter().flat_map(of_one).collect()
}

#[cfg(test)]
mod tests {
    use tpgate_evidence::{Finding, FindingKind};
    use tpgate_judge::verdict::{CaseVerdict, RankInfo, RunInfo};

    use super::*;

    fn run(mode: &str, fault: Option<FindingKind>) -> Verdict {
        let facts = Some((MODE.to_owned(), mode.to_owned())).filter(|_| !mode.is_empty());
        let ranks = vec![RankInfo { facts: facts.into_iter().collect(), ..RankInfo::default() }];
        let cases = vec![CaseVerdict { verdict: Outcome::Pass, ..CaseVerdict::default() }];
        let findings = Vec::from_iter(fault.map(|it| Finding::new(it, [], String::new())));
        Verdict::combine(RunInfo { ranks, ..RunInfo::default() }, cases, findings)
    }

    #[test]
    fn compiled_code_is_blamed_only_if_eager_mode_passes_and_the_failure_then_returns() {
        let (wrong, died) = (Some(FindingKind::WrongPartial), Some(FindingKind::RuntimeError));
        for (first, eager, again, wanted) in [
            ("compiled", run("eager", wrong), None, Some(Diagnosis::FailsInEagerMode)),
            ("compiled", run("eager", None), wrong, Some(Diagnosis::NeedsCompiledCode)),
            ("compiled", run("eager", None), None, Some(Diagnosis::Flaky)),
            ("compiled", run("compiled", wrong), wrong, None),
            ("compiled", run("eager", died), wrong, None),
            ("eager", run("eager", None), wrong, Some(Diagnosis::Flaky)),
            ("", run("", None), wrong, None),
        ] {
            let rerun =
                |is_eager| Ok(Some(if is_eager { eager.clone() } else { run(first, again) }));
            assert_eq!(diagnose(&run(first, wrong), rerun).unwrap().0, wanted);
        }
    }
}
