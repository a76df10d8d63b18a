//! `tpgate audit`: judges one tapped run, from what was measured against its checkpoint.

mod breach;
mod case;
mod combined;
mod copies;
mod notes;
mod output;
mod same_steps;

use std::{cmp::Reverse, collections::HashMap};

use anyhow::{Result, ensure};
use tpgate_base::{
    digest::Digest,
    ids::{Site, TokenId},
    text::printable,
};
use tpgate_evidence::{
    Check, Finding, FindingKind, RunId,
    audit::{Audit, RequestAudit},
    folder::TraceHeader,
    measurement::Phase,
    statistic::Threshold,
    tap::{
        self, Arithmetic, Stages, TapJournal,
        requests::{Partial, Request, follow},
    },
    traced::TracedFolder,
};
use tpgate_numerics::precision::Precision;

pub use self::{
    breach::Breach,
    combined::{Combined, Counts},
};
use crate::{
    distribution::Skews,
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
    /// The names and ids of all its requests, whether they were asked for or not.
    pub names: Vec<String>,
    /// It has one part in this many of the chance of a false alarm.
    pub weight: usize,
    /// How many requests the tap could not follow and no longer has, unless others were asked for.
    unfollowed: usize,
}

/// What the user asks of an audit.
pub struct Asked<'a> {
    /// The names of the requests to judge, or none for all.
    pub cases: &'a [String],
    pub precision: Option<Precision>,
    pub weight: usize,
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
        // Only the last stage of a pipeline samples.
        if let (Some(tap), Some(extent)) = (Stages(&taps).at(Site::LOGITS).first(), &run.extent) {
            requests = follow(tap, extent);
        }
        requests
            .retain(|it| !it.passes.is_empty() || it.unfollowed.is_some() || it.partial.is_none());
        // Until a rank's writer has ended a request, it has not read that request's blocks again.
        for ended in taps.iter().filter(|tap| tap.cache.is_some()).map(|tap| tap.ended()) {
            let unended = requests.iter_mut().filter(|it| !ended.contains(it.name.as_str()));
            unended.for_each(|it| it.partial = Some(Partial::Cut));
        }
        let names = requests.iter().flat_map(Request::names).cloned().collect();
        let listed = requests.iter().filter(|request| request.unfollowed.is_some()).count();
        let counted = taps.first().filter(|_| asked.cases.is_empty());
        let unfollowed =
            counted.map_or(0, |tap| tap.ending.served.unfollowed.saturating_sub(listed));
        requests
            .retain(|it| asked.cases.is_empty() || it.names().any(|it| asked.cases.contains(it)));
        let arithmetic = |request: &Request| {
            let recorded = Arithmetic::of(&taps, request);
            Arithmetic { precision: asked.precision.unwrap_or(recorded.precision), ..recorded }
        };
        let arithmetics = requests.iter().map(arithmetic).collect();
        Ok(Self { run, requests, arithmetics, names, weight: asked.weight, unfollowed })
    }

    /// Leaves out the requests that `keep` does not accept.
    pub fn retain(&mut self, mut keep: impl FnMut(&Request) -> bool) {
        let all = self.requests.drain(..).zip(self.arithmetics.drain(..));
        (self.requests, self.arithmetics) = all.filter(|(request, _)| keep(request)).unzip();
    }

    /// A number that is the same for the recordings of one start of an engine.
    pub fn start(&self) -> u64 {
        let job = self.run.journals.values().find_map(|journal| journal.job.as_ref());
        job.map_or(0, |job| job.started.to_bits())
    }

    /// Whether a trainer had replaced the weights that the engine loaded.
    pub fn has_replaced_weights(&self) -> bool {
        self.run.weights_replaced
    }

    /// Whether the tap will add no more to it.
    pub fn is_closed(&self) -> bool {
        let is_sealed = self.run.journals.values().all(|journal| !journal.is_unsealed);
        is_sealed && self.run.taps().iter().all(|tap| !tap.ending.open)
    }

    /// Takes a journal without a seal for that of an engine that is still running, which is no fault
    /// yet. Returns whether there is one.
    pub fn await_seals(&mut self) -> bool {
        let journals = self.run.journals.values_mut();
        journals.map(|it| usize::from(std::mem::take(&mut it.is_unsealed))).sum::<usize>() > 0
    }

    /// Whether only some ranks had created it when the engine was killed, or have so far.
    pub fn was_never_begun(&self) -> bool {
        let is_quiet = self.run.endings(UsersText::Hidden).is_empty()
            && self.run.taps().iter().all(|tap| tap.ended().is_empty());
        !self.run.missing.is_empty()
            && is_quiet
            && self.run.taps().iter().all(|tap| tap.ending.open)
    }

    /// The threshold of the whole run, for a model of this many sites.
    pub fn threshold(&self, sites: usize) -> Threshold {
        let tokens: usize = self.requests.iter().map(|request| request.own_rows().count()).sum();
        Threshold::for_run(
            [sites, self.run.world, self.weight].into_iter().fold(tokens, usize::saturating_mul),
        )
    }

    pub fn digests(&self) -> Vec<Digest> {
        self.run.journals.values().map(|journal| journal.digest).collect()
    }

    /// Every rank's journal, if there is anything to measure.
    pub fn measurable(&self) -> Option<Vec<&TapJournal>> {
        let has_rows = self.requests.iter().any(|request| !request.passes.is_empty());
        Some(self.run.taps()).filter(|_| self.is_sound() && has_rows)
    }

    pub fn is_sound(&self) -> bool {
        self.run.taps().len() == self.run.world && self.run.findings.is_empty()
    }

    fn has_whole_request(&self) -> bool {
        self.requests.iter().any(|it| it.partial.is_none() || it.unfollowed.is_some())
    }

    /// The requests that cannot be audited and were dropped keep the run from passing too.
    fn dropped_unfollowed(&self) -> Option<Finding> {
        let (served, count) = (&self.run.taps().first()?.ending.served, self.unfollowed);
        let why = printable(served.why_unfollowed.as_deref().unwrap_or_default());
        let message = format!(
            "{count} more requests cannot be audited; the first of all could not since {why}"
        );
        (count > 0).then(|| Finding::new(FindingKind::MissingEvidence, [], message))
    }

    fn verdict(
        &self,
        audit: &Audit,
        decode: &Decode,
        text: UsersText,
        skews: &mut Skews,
    ) -> Verdict {
        let (info, taps) = (self.run.info(), self.run.taps());
        let known_ranks = info.ranks.clone();
        let mut verdict = VerdictBuilder::new(info);
        verdict.users_text(text);
        verdict.missing_ranks(self.run.missing.clone());
        verdict.invalidate(self.run.findings.clone());
        verdict.notes(notes::of_recording(self).into_iter().chain(audit.notes.clone()));

        // A sound run with no rows needs no checkpoint to show that its prompts were never fed.
        let (empty, threshold) = (RequestAudit::default(), self.threshold(audit.sites));
        let of_request = |index| {
            let own = audit.requests.get(index).or(self.is_sound().then_some(&empty));
            (own, own.and_then(|it| Breach::first(&it.measurements, threshold)))
        };
        let audits = Vec::from_iter((0..self.requests.len()).map(of_request));
        let sound = audits.iter().map(|(own, breach)| own.filter(|_| breach.is_none()));
        let drawn = self.requests.iter().zip(sound).map(|(request, own)| {
            (own.map_or(&[][..], |it| &it.choices), request.sampler.as_ref().and_then(|it| it.seed))
        });
        let skews = skews.find(drawn, self.weight);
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
                stages: Stages(&taps),
                text,
            };
            evidence.add_to(&mut verdict, own, decode(&request.generated).unwrap_or_default());
        }
        verdict.findings(self.run.endings(text).into_iter().chain(self.dropped_unfollowed()));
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
        verdict.finish_part()
    }
}
