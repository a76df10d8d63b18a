//! `tpgate audit`: judges one tapped run, from what was measured against its checkpoint.

mod case;
mod message;
mod notes;
mod same_steps;

use std::{cmp::Reverse, collections::HashMap, path::Path};

use anyhow::{Context, Result, ensure};
use tpgate_base::ids::TokenId;
use tpgate_evidence::{
    Check, Finding, RunId,
    audit::{Phase, RequestAudit},
    folder::TraceHeader,
    tap::{
        self, TapJournal,
        requests::{Request, follow},
    },
};
use tpgate_numerics::precision::Precision;

use crate::{
    traced::Run,
    verdict::{Verdict, VerdictBuilder},
};

/// A tapped run whose journals have been through the roll call.
pub struct TappedRun {
    run: Run,
    /// The requests that have a recorded token, or that the tap could not follow.
    pub requests: Vec<Request>,
    /// How many more requests had arrived when the recording ended.
    unstarted: usize,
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

impl TappedRun {
    pub fn read(path: &Path) -> Result<Self> {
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
            "{folder}: this is one of tpgate's own runs, which audit themselves; use `tpgate check`"
        );
        ensure!(
            header.schema == tap::SCHEMA,
            "{folder}: its tap recorded only sketches; compare it with `tpgate diff`, or record \
             again with this release's tap"
        );
        let mut run = Run::read_journals(path)?;
        let different_steps = same_steps::check(&run);
        run.findings.extend(different_steps);
        let mut requests = match (run.taps().first(), run.extent) {
            (Some(tap), Some(extent)) => follow(tap, extent).context(folder.to_string())?,
            _ => Vec::new(),
        };
        let all = requests.len();
        if run.extent.is_some_and(|extent| extent.is_cut) {
            requests.retain(|request| !request.passes.is_empty() || request.unfollowed.is_some());
        }
        Ok(Self { run, unstarted: all - requests.len(), requests })
    }

    /// Every rank's journal and the engine's precision, if there is anything to measure.
    pub fn measurable(&self) -> Option<(Vec<&TapJournal>, Precision)> {
        let taps = self.run.taps();
        let is_sound = taps.len() == self.run.world && self.run.findings.is_empty();
        let has_rows = self.requests.iter().any(|request| !request.passes.is_empty());
        Some((taps, self.precision()?)).filter(|_| is_sound && has_rows)
    }

    fn precision(&self) -> Option<Precision> {
        self.run.journals.values().filter_map(|journal| Some(journal.numerics?.precision)).max()
    }

    pub fn verdict(&self, measured: Measured) -> Verdict {
        let info = self.run.info();
        let known_ranks = info.ranks.clone();
        let mut verdict = VerdictBuilder::new(info);
        verdict.missing_ranks(self.run.missing.clone());
        verdict.invalidate(self.run.findings.clone());
        verdict.notes(notes::of_recording(self).into_iter().chain(measured.notes));
        let parts = measured.audits.iter().flat_map(|audit| &audit.unreached);
        verdict.unreached_experts(&measured.model, parts.map(|(site, experts)| (*site, experts)));

        // The first finding is taken as the cause. Among requests that fail at the same place, the
        // one that shows the most ranks, and that owes nothing to the cache, describes it best.
        let mut places = HashMap::new();
        let mut audits = measured.audits.into_iter();
        for request in &self.requests {
            let audit = audits.next();
            if let Some(breach) = audit.as_ref().and_then(|audit| audit.breach.as_ref()) {
                let after_hit = breach.comparison.phase == Phase::AfterCacheHit;
                let place = (breach.site, breach.stage, Reverse(breach.ranks.len()), after_hit);
                places.insert(request.name.as_str(), place);
            }
            let text = measured.decode.and_then(|decode| decode(&request.generated));
            let evidence = case::Evidence { request, audit, ranks: &known_ranks };
            evidence.add_to(&mut verdict, self.precision(), text.unwrap_or_default());
        }
        verdict.findings(self.run.endings.clone());
        verdict.sort_findings(|finding: &Finding| {
            let place = finding.case.as_deref().and_then(|case| places.get(case)).copied();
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
