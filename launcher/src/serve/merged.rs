//! Makes one verdict of a server's start, its probe and its audit. Its cases have the same names in
//! every night.

use std::collections::BTreeMap;

use tpgate_base::text::printable;
use tpgate_evidence::{
    Check, Finding, FindingKind,
    served::{AUDIT, PROBE},
};
use tpgate_judge::verdict::{CaseVerdict, Outcome, RunInfo, Server, Verdict};

/// The case that passes if the server became ready, and stayed up.
pub const START: &str = "start";
/// The fact that says whether there was an audit.
pub const JUDGED_BY: &str = "judged by";
const UNRECORDED: &str = "nothing was recorded, so the probe alone judged the server; for an \
                          audit, install the tap in its environment";
/// So many different findings of an audit are kept. Its own verdict has them all.
const MAX_FINDINGS: usize = 16;

#[derive(Default)]
pub struct Parts {
    /// What went wrong with the server's process, with the end of its log.
    pub failure: Option<String>,
    pub probe: Option<Verdict>,
    /// It is absent if nothing was recorded.
    pub audit: Option<Result<Verdict, String>>,
    pub facts: BTreeMap<String, String>,
    pub reproduce: String,
}

fn of_case(name: &str, finding: Finding) -> Finding {
    Finding { case: Some(name.to_owned()), ..finding }
}

/// All recorded requests are one case. It has the data of the request that failed first, or else of the one that came nearest to it.
fn of_audit(audit: &Verdict) -> (CaseVerdict, Vec<Finding>) {
    let failed = audit.cases.iter().find(|it| {
        audit.findings.first().is_some_and(|first| first.case.as_ref() == Some(&it.name))
    });
    let ratio = |it: &&CaseVerdict| it.worst_ratio().map_or(0, |it| it.0.to_bits());
    let shown =
        failed.or(audit.cases.iter().filter(|it| it.verdict == Outcome::Pass).max_by_key(ratio));
    let case = CaseVerdict {
        name: AUDIT.to_owned(),
        verdict: audit.verdict,
        excused: false,
        run_folder: Some(AUDIT.to_owned()),
        ..shown.cloned().unwrap_or_default()
    };
    let finding = |group: Vec<&Finding>| {
        let request =
            group[0].case.as_ref().map(|it| format!("\nthe request is {}", printable(it)));
        let others =
            (group.len() > 1).then(|| format!(", and {} more fail there", group.len() - 1));
        let message =
            request.into_iter().chain(others).fold(group[0].message.clone(), |all, it| all + &it);
        of_case(AUDIT, Finding { message, ..group[0].clone() })
    };
    (case, audit.findings_by_cause().into_iter().take(MAX_FINDINGS).map(finding).collect())
}

impl Parts {
    /// Whether the server was found wrong, whatever became of the rest.
    pub fn has_own_finding(&self) -> bool {
        let mut verdicts = self.probe.iter().chain(self.audit.iter().flatten());
        self.failure.is_some() || verdicts.any(|it| it.verdict == Outcome::Fail)
    }

    /// `hide` takes the command's secrets out of a text.
    pub fn verdict(self, hide: impl Fn(&str) -> String) -> Verdict {
        let Self { failure, probe, audit, mut facts, reproduce } = self;
        let verdict =
            if failure.is_none() && probe.is_some() { Outcome::Pass } else { Outcome::Fail };
        let checks_run = vec![Check::Runtime];
        let mut cases = vec![CaseVerdict {
            name: START.to_owned(),
            verdict,
            checks_run,
            ..CaseVerdict::default()
        }];
        let died =
            failure.map(|it| of_case(START, Finding::new(FindingKind::RuntimeError, [], it)));
        let (mut findings, probe) = (Vec::from_iter(died), probe.unwrap_or_default());
        cases.extend(
            probe
                .cases
                .into_iter()
                .map(|it| CaseVerdict { run_folder: Some(PROBE.to_owned()), ..it }),
        );
        // A wrong prompt makes the rest wrong. Of the rest, the audit's findings say the most.
        let (of_prompts, others): (Vec<_>, _) =
            probe.findings.into_iter().partition(|it| it.check == Check::Prompt);
        findings.extend(of_prompts);
        let unaudited = |why: &str, excused| {
            let (name, verdict, why) = (AUDIT.to_owned(), Outcome::NotRun, Some(why.to_owned()));
            CaseVerdict { name, verdict, why, excused, ..CaseVerdict::default() }
        };
        let mut notes = probe.notes;
        match &audit {
            Some(Ok(audit)) => {
                let (case, own) = of_audit(audit);
                cases.push(case);
                findings.extend(own);
                notes.retain(|it| !it.starts_with(tpgate_judge::probe::NO_DIRECTIONS));
                notes.extend(
                    audit.coverage.map(|it| it.to_string()).into_iter().chain(audit.notes.clone()),
                );
            }
            Some(Err(why)) => cases.push(unaudited(why, false)),
            None => {
                cases.push(unaudited(UNRECORDED, true));
                notes.extend((verdict == Outcome::Pass).then(|| UNRECORDED.to_owned()));
            }
        }
        findings.extend(others);
        if let Some(Err(why)) = &audit {
            let message = format!("the recording cannot be audited: {}", printable(why));
            findings.push(of_case(AUDIT, Finding::new(FindingKind::MissingEvidence, [], message)));
        }
        let judges = if audit.is_some() { "the probe and the audit" } else { "the probe alone" };
        facts.insert(JUDGED_BY.to_owned(), judges.to_owned());

        let audit = audit.and_then(Result::ok).unwrap_or_default();
        let world_size = audit.world_size.max(probe.world_size);
        let info = RunInfo {
            world_size,
            backend: "server".to_owned(),
            collective: audit.collective,
            ranks: audit.ranks,
        };
        findings.iter_mut().for_each(|it| it.message = hide(&it.message));
        let mut all = Verdict::combine(info, cases, findings);
        let server = probe.server.unwrap_or_default();
        facts.extend(server.facts.clone());
        (all.server, all.coverage, all.notes) =
            (Some(Server { facts, ..server }), audit.coverage, notes);
        (all.missing_ranks, all.reproduce) =
            (audit.missing_ranks, (all.verdict != Outcome::Pass).then_some(reproduce));
        all
    }
}
