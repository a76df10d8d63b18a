//! `tpgate audit`: judges one tapped run, from what was measured against its checkpoint.

mod breach;
mod case;
mod copies;
mod distribution;
mod notes;
mod output;
mod same_steps;

use std::{cmp::Reverse, collections::HashMap};

use anyhow::{Result, ensure};
use tpgate_base::{
    digest::Digest,
    ids::TokenId,
    text::{printable, suggest_name},
};
use tpgate_evidence::{
    Check, Finding, FindingKind, RunId,
    audit::{Audit, RequestAudit},
    folder::TraceHeader,
    measurement::Phase,
    statistic::Threshold,
    tap::{
        self, Arithmetic, TapJournal,
        requests::{Request, follow},
    },
    traced::TracedFolder,
};
use tpgate_numerics::precision::Precision;

use self::breach::Breach;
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

impl TappedRun {
    pub fn new(folder: TracedFolder, asked: &Asked) -> Result<Self> {
        let (path, TraceHeader { id, schema, .. }) = (folder.path.display(), &folder.header);
        ensure!(
            *id == RunId::Tap,
            "{path}: its `id` is not \"tap\", so it is one of tpgate's own runs, which check \
             themselves; use `tpgate check`"
        );
        ensure!(
            tap::has_tensors(id, *schema),
            "{path}: its tap recorded only sketches; compare it with `tpgate diff`, or record again \
             with this release's tap"
        );
        let mut run = Run::new(folder);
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

    /// The threshold of the whole run, for a model of this many sites.
    pub fn threshold(&self, sites: usize) -> Threshold {
        let tokens: usize = self.requests.iter().map(|request| request.own_rows().count()).sum();
        Threshold::for_run(tokens.saturating_mul(sites).saturating_mul(self.run.world))
    }

    pub fn digests(&self) -> Vec<Digest> {
        self.run.journals.values().map(|journal| journal.digest).collect()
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

    pub fn verdict(&self, audit: &Audit, decode: &Decode, text: UsersText) -> Verdict {
        let (info, taps) = (self.run.info(), self.run.taps());
        let known_ranks = info.ranks.clone();
        let mut verdict = VerdictBuilder::new(info);
        verdict.users_text(text);
        verdict.missing_ranks(self.run.missing.clone());
        verdict.invalidate(self.run.findings.clone());
        verdict.notes(notes::of_recording(self).into_iter().chain(audit.notes.clone()));
        let parts = audit.requests.iter().flat_map(|it| &it.unreached);
        verdict.unreached_experts(&audit.model, parts.map(|(site, experts)| (*site, experts)));

        // A sound run with no rows needs no checkpoint to show that its prompts were never fed.
        let (empty, threshold) = (RequestAudit::default(), self.threshold(audit.sites));
        let of_request = |index| {
            let own = audit.requests.get(index).or(self.is_sound().then_some(&empty));
            (own, own.and_then(|it| Breach::first(&it.measurements, threshold)))
        };
        let audits = Vec::from_iter((0..self.requests.len()).map(of_request));
        let sound = audits.iter().map(|(own, breach)| own.filter(|_| breach.is_none()));
        let skews = distribution::skews(&self.requests, sound);
        // The first finding is taken as the cause. Among requests that fail at the same place, the
        // one that shows the most ranks, names a cause and owes nothing to the cache describes it best.
        let mut places = HashMap::new();
        for (index, (request, (own, breach))) in self.requests.iter().zip(audits).enumerate() {
            let arithmetic = &self.arithmetics[index];
            let coarse = arithmetic.coarser_tensor(&taps, request);
            let of_coarse =
                coarse.as_ref().map(|it| (it.site, None, Reverse(it.ranks.len()), [false; 2]));
            let of_breach =
                breach.as_ref().map(|Breach { measured, comparison, ranks, .. }| {
                    let follows_cache_hit = comparison.reading.phase == Phase::AfterCacheHit;
                    let flaws = [measured.cause.is_none(), follows_cache_hit];
                    (measured.site, Some(measured.stage), Reverse(ranks.len()), flaws)
                });
            places.insert(request.name.as_str(), of_coarse.into_iter().chain(of_breach).min());
            let (ranks, precision, skew) = (&known_ranks, arithmetic.precision, skews[index]);
            let evidence = case::Evidence {
                request,
                precision,
                coarse,
                breach,
                threshold,
                sites: audit.sites,
                skew,
                ranks,
                text,
            };
            evidence.add_to(&mut verdict, own, decode(&request.generated).unwrap_or_default());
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
