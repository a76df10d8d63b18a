//! One case of one run: its ranks' records, and whether they agree with each other.

use std::collections::{BTreeMap, BTreeSet};

use tpgate_base::{
    ids::{Rank, Site},
    text::ranks,
    vote::Vote,
};
use tpgate_evidence::{
    Finding, FindingKind,
    trace::Row,
    trace_journal::{Rows, Sequence, TraceJournal, Traced},
};
use tpgate_numerics::precision::Numerics;

use super::Run;
use crate::verdict::Examined;

#[derive(Clone, Copy, PartialEq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Part {
    Input,
    Result,
}

impl Part {
    fn of(self, traced: &Traced) -> &Rows {
        if self == Part::Input { &traced.input } else { &traced.result }
    }
}

pub struct Side<'a> {
    pub run: &'a Run,
    /// The lowest rank's, which stands for all once they are known to agree.
    pub sequence: &'a Sequence,
    ranks: Vec<(Rank, &'a Sequence)>,
}

/// Two ranks' sketches of one tensor, which differ only if their devices add in another order.
struct Replica<'a>(&'a Row);

impl PartialEq for Replica<'_> {
    fn eq(&self, other: &Self) -> bool {
        let error = self.0.error(other.0);
        error <= tpgate_evidence::bounds::SUM || !(self.0.is_finite() || other.0.is_finite())
    }
}

impl<'a> Side<'a> {
    pub fn new(run: &'a Run, sequence: &'a Sequence) -> Self {
        let own = |(&rank, journal): (&Rank, &'a TraceJournal)| {
            Some((rank, journal.sequences.iter().find(|it| it.name == sequence.name)?))
        };
        Self { run, sequence, ranks: run.journals.iter().filter_map(own).collect() }
    }

    /// The ranks whose journals have the case.
    pub fn journals(&self) -> Examined {
        Examined::by_rank("journal", self.run.world, self.ranks.iter().map(|(rank, _)| *rank))
    }

    pub fn numerics(&self) -> Option<Numerics> {
        self.ranks.iter().filter_map(|(_, own)| own.numerics).max_by_key(|it| it.precision)
    }

    pub fn sites(&self) -> BTreeSet<Site> {
        self.ranks.iter().flat_map(|(_, own)| own.sites.keys().copied()).collect()
    }

    pub fn at(&self, site: Site) -> impl Iterator<Item = (Rank, &'a Traced)> {
        self.ranks.iter().filter_map(move |(rank, own)| Some((*rank, own.sites.get(&site)?)))
    }

    /// Each position's row, from the lowest rank that has it.
    pub fn rows(&self, site: Site, part: Part) -> Rows<&'a Row> {
        let mut rows = BTreeMap::new();
        for (&position, row) in self.at(site).flat_map(|(_, traced)| part.of(traced)) {
            rows.entry(position).or_insert(row);
        }
        rows
    }

    /// The position after the last that any layer was traced at.
    pub fn traced(&self) -> usize {
        let layers = self.sites().into_iter().filter(|site| site.layer.is_some());
        let last = layers.filter_map(|site| self.rows(site, Part::Result).into_keys().next_back());
        last.max().map_or(0, |last| last + 1)
    }

    /// Ranks that did not run the case, or were fed other tokens than the rest.
    pub fn astray(&self) -> Option<Finding> {
        let label = &self.run.label;
        let mut absent: Vec<Rank> = self.run.journals.keys().copied().collect();
        absent.retain(|rank| self.ranks.iter().all(|(ran, _)| ran != rank));
        if !absent.is_empty() {
            let message = format!("{} of {label} did not run the case", ranks(&absent));
            return Some(Finding::new(FindingKind::RankMissing, absent, message));
        }
        let vote = Vote::of(self.ranks.iter().map(|(rank, own)| (*rank, &own.tokens)));
        let dissent = vote.dissent()?;
        let at = dissent.odd.iter().zip(*dissent.usual).take_while(|(a, b)| a == b).count();
        let (odd, usual, caveat) =
            (ranks(dissent.minority), ranks(dissent.majority), dissent.caveat());
        let message =
            format!("{odd} of {label} had other tokens than {usual}, from token {at} on{caveat}");
        let kind = if at < self.sequence.prompt {
            FindingKind::WrongPrompt
        } else {
            FindingKind::OutputDiffers
        };
        Some(Finding { token_index: Some(at), ..Finding::new(kind, dissent.blamed, message) })
    }

    /// The first token at which the ranks' copies of a tensor differ.
    pub fn split(&self, site: Site, part: Part) -> Option<Finding> {
        self.rows(site, part).into_keys().find_map(|position| {
            let copy = |(rank, traced)| Some((rank, Replica(part.of(traced).get(&position)?)));
            let vote = Vote::of(self.at(site).filter_map(copy));
            let dissent = vote.dissent()?;
            let message = format!(
                "{} of {} had another {} than {} at {site}, token {position}\nthey differ by {:.1e}{}",
                ranks(dissent.minority),
                self.run.label,
                part,
                ranks(dissent.majority),
                dissent.odd.0.error(dissent.usual.0),
                dissent.caveat()
            );
            let kind = if part == Part::Result { FindingKind::WrongSum } else { FindingKind::TraceDiffers };
            Some(Finding { token_index: Some(position), ..Finding::new(kind, dissent.blamed, message).at(site) })
        })
    }
}
