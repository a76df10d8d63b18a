//! `tpgate audit`: judges one tapped run, from what was measured against its checkpoint.

mod case;
mod copies;
mod distribution;
mod message;
mod notes;
mod output;
mod same_steps;

use std::{cmp::Reverse, collections::HashMap, path::Path};

use anyhow::{Result, ensure};
use tpgate_base::{
    ids::TokenId,
    text::{printable, suggest_name},
};
use tpgate_evidence::{
    Check, Finding, FindingKind, RunId,
    audit::{Phase, RequestAudit},
    folder::TraceHeader,
    tap::{
        self, Arithmetic, TapJournal,
        requests::{Request, follow},
    },
};
use tpgate_numerics::precision::Precision;

use crate::{
    traced::Run,
    verdict::{UsersText, Verdict, VerdictBuilder},
};

/// A tapped run whose journals have been through the roll call.
pub struct TappedRun {
    run: Run,
    /// The requests that have something to be judged by, or that the tap could not follow.
    pub requests: Vec<Request>,
    /// For each of them, the arithmetic whose bounds it is held to.
    pub arithmetics: Vec<Arithmetic>,
    /// Whether some requests were selected, so that the others do not count.
    is_selection: bool,
}

/// What the user asks of an audit.
pub struct Asked<'a> {
    /// The names of the requests to judge, or none for all.
    pub cases: &'a [String],
    pub precision: Option<Precision>,
    /// It decides between copies of the checkpoint that equally many ranks have.
    pub trusted: copies::Trusted<'a>,
}

type Decode<'a> = dyn Fn(&[TokenId]) -> Option<String> + 'a;

/// What the audit adds to the recording.
#[derive(Default)]
pub struct Measured<'a> {
    /// One for each request. There are none if the run could not be measured.
    pub audits: Vec<RequestAudit>,
    pub decode: Option<&'a Decode<'a>>,
    pub notes: Vec<String>,
    /// The checkpoint, as the user knows it.
    pub model: String,
}

fn ensure_auditable(path: &Path) -> Result<()> {
    let folder = path.display();
    ensure!(
        !path.join("dp-0").is_dir(),
        "{folder}: it holds a run for each data-parallel replica; audit each, from {folder}/dp-0 on"
    );
    ensure!(
        path.exists(),
        "{folder}: no such folder; if TPGATE_TAP named it, install the tap in vLLM's environment"
    );
    let header = TraceHeader::read(path)?;
    ensure!(
        header.id == RunId::Tap,
        "{folder}: its `id` is not \"tap\", so it is one of tpgate's own runs, which audit \
         themselves; use `tpgate check`"
    );
    ensure!(
        tap::has_tensors(header.schema),
        "{folder}: its tap recorded only sketches; compare it with `tpgate diff`, or record again \
         with this release's tap"
    );
    Ok(())
}

impl TappedRun {
    pub fn read(path: &Path, asked: &Asked) -> Result<Self> {
        ensure_auditable(path)?;
        let mut run = Run::read_journals(path)?;
        let found = same_steps::check(&run).or_else(|| copies::check(&run, asked.trusted));
        run.findings.extend(found);
        let (taps, mut requests) = (run.taps(), Vec::new());
        if let (Some(tap), Some(extent)) = (taps.first(), &run.extent) {
            requests = follow(tap, extent);
        }
        requests
            .retain(|it| !it.passes.is_empty() || it.unfollowed.is_some() || it.partial.is_none());
        for name in asked.cases.iter().filter(|_| run.findings.is_empty()) {
            let known = requests.iter().map(|request| request.name.as_str());
            ensure!(
                known.clone().any(|known| known == name),
                "--case {name:?} is not in the recording; {}",
                suggest_name(name, known)
            );
        }
        requests.retain(|it| asked.cases.is_empty() || asked.cases.contains(&it.name));
        let arithmetic = |request: &Request| {
            let recorded = Arithmetic::of(&taps, request);
            Arithmetic { precision: asked.precision.unwrap_or(recorded.precision), ..recorded }
        };
        let arithmetics = requests.iter().map(arithmetic).collect();
        Ok(Self { run, requests, arithmetics, is_selection: !asked.cases.is_empty() })
    }

    /// Every rank's journal, if there is anything to measure.
    pub fn measurable(&self) -> Option<Vec<&TapJournal>> {
        let has_rows = self.requests.iter().any(|request| !request.passes.is_empty());
        Some(self.run.taps()).filter(|_| self.is_sound() && has_rows)
    }

    fn is_sound(&self) -> bool {
        self.run.taps().len() == self.run.world && self.run.findings.is_empty()
    }

    /// What keeps the run from passing, although no request in the recording shows it.
    fn beyond_the_requests(&self) -> Option<Finding> {
        let served = &self.run.taps().first()?.ending.served;
        let listed = self.requests.iter().filter(|request| request.unfollowed.is_some()).count();
        let dropped = served.unfollowed.saturating_sub(listed);
        let is_whole =
            |request: &Request| request.partial.is_none() || request.unfollowed.is_some();
        let message = if dropped > 0 && !self.is_selection {
            let why = printable(served.why_unfollowed.as_deref().unwrap_or_default());
            format!(
                "{dropped} more requests cannot be audited; the first of all could not since {why}"
            )
        } else if served.requests > 0 && self.is_sound() && !self.requests.iter().any(is_whole) {
            "no whole request was recorded, so the run cannot pass\nlet the engine finish one, and \
             give it room with TPGATE_TAP_MAX_TOKENS and TPGATE_TAP_MAX_BYTES"
                .to_owned()
        } else {
            return None;
        };
        Some(Finding::new(FindingKind::MissingEvidence, [], message))
    }

    pub fn verdict(&self, measured: Measured, text: UsersText) -> Verdict {
        let (info, taps) = (self.run.info(), self.run.taps());
        let known_ranks = info.ranks.clone();
        let mut verdict = VerdictBuilder::new(info);
        verdict.users_text(text);
        verdict.missing_ranks(self.run.missing.clone());
        verdict.invalidate(self.run.findings.clone());
        verdict.notes(notes::of_recording(self).into_iter().chain(measured.notes));
        let parts = measured.audits.iter().flat_map(|audit| &audit.unreached);
        verdict.unreached_experts(&measured.model, parts.map(|(site, experts)| (*site, experts)));

        let mut audits = measured.audits.into_iter();
        // A sound run with no rows needs no checkpoint to show that its prompts were never fed.
        let mut audit = |_| audits.next().or_else(|| self.is_sound().then(RequestAudit::default));
        let audits = Vec::from_iter(self.requests.iter().map(&mut audit));
        let skews = distribution::skews(&self.requests, &audits);
        // The first finding is taken as the cause. Among requests that fail at the same place, the
        // one that shows the most ranks, names a cause and owes nothing to the cache describes it best.
        let mut places = HashMap::new();
        for (index, (request, audit)) in self.requests.iter().zip(audits).enumerate() {
            let arithmetic = &self.arithmetics[index];
            let coarse = arithmetic.coarser_tensor(&taps, request);
            let of_coarse =
                coarse.as_ref().map(|it| (it.site, None, Reverse(it.ranks.len()), [false; 2]));
            let of_breach = audit.as_ref().and_then(|audit| audit.breach.as_ref()).map(|breach| {
                let after_hit = breach.comparison.phase == Phase::AfterCacheHit;
                (
                    breach.site,
                    Some(breach.stage),
                    Reverse(breach.ranks.len()),
                    [breach.cause.is_none(), after_hit],
                )
            });
            places.insert(request.name.as_str(), of_coarse.into_iter().chain(of_breach).min());
            let answer = measured.decode.and_then(|decode| decode(&request.generated));
            let (ranks, precision, skew) = (&known_ranks, arithmetic.precision, skews[index]);
            let evidence = case::Evidence { request, precision, coarse, skew, ranks, text };
            evidence.add_to(&mut verdict, audit, answer.unwrap_or_default());
        }
        verdict.findings(self.run.endings(text).into_iter().chain(self.beyond_the_requests()));
        verdict.coverage(taps.iter().map(|tap| tap.ending.served.requests).max().unwrap_or(0));
        verdict.sort_findings(|finding: &Finding| {
            let place = finding.case.as_deref().and_then(|case| *places.get(case)?);
            let order = match finding.check {
                _ if self.run.findings.contains(finding) => 0,
                Check::Prompt => 1,
                Check::Parity | Check::Collective => 2,
                Check::Output => 3,
                _ => 4,
            };
            (order, place.filter(|_| order == 2))
        });
        verdict.finish()
    }
}
