//! Gathers one run's records of one case, and checks that its ranks agree with each other.

use std::collections::{BTreeMap, BTreeSet};

use tpgate_base::{
    ids::{Rank, Site},
    text::ranks,
    vote::Vote,
};
use tpgate_evidence::{
    Finding, FindingKind,
    trace::Row,
    trace_journal::{Rows, Sequence, SiteTrace, TraceJournal},
};
use tpgate_numerics::precision::Numerics;

use super::Run;
use crate::verdict::{Examined, UsersText};

/// Which of a site's tensors is compared.
#[derive(Clone, Copy, PartialEq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum TensorRole {
    Input,
    Result,
}

impl TensorRole {
    fn of(self, trace: &SiteTrace) -> &Rows {
        if self == TensorRole::Input { &trace.input } else { &trace.result }
    }
}

pub struct RunCase<'a> {
    pub run: &'a Run,
    /// The lowest rank's records, which represent all ranks once they are known to agree.
    pub sequence: &'a Sequence,
    pub text: UsersText,
    ranks: Vec<(Rank, &'a Sequence)>,
}

/// One rank's sketch of a tensor that every rank holds.
struct Replica<'a>(&'a Row);

impl PartialEq for Replica<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.0.is_copy_of(other.0)
    }
}

impl<'a> RunCase<'a> {
    pub fn new(run: &'a Run, sequence: &'a Sequence, text: UsersText) -> Self {
        let find_case = |(&rank, journal): (&Rank, &'a TraceJournal)| {
            Some((rank, journal.sequences.iter().find(|other| other.name == sequence.name)?))
        };
        Self { run, sequence, text, ranks: run.journals.iter().filter_map(find_case).collect() }
    }

    /// The ranks whose journals have the case.
    pub fn journals(&self) -> Examined {
        Examined::by_rank("journal", self.run.world, self.ranks.iter().map(|(rank, _)| *rank))
    }

    pub fn numerics(&self) -> Option<Numerics> {
        self.ranks
            .iter()
            .filter_map(|(_, sequence)| sequence.numerics)
            .max_by_key(|numerics| numerics.precision)
    }

    pub fn sites(&self) -> BTreeSet<Site> {
        self.ranks.iter().flat_map(|(_, sequence)| sequence.sites.keys().copied()).collect()
    }

    pub fn at(&self, site: Site) -> impl Iterator<Item = (Rank, &'a SiteTrace)> {
        self.ranks
            .iter()
            .filter_map(move |(rank, sequence)| Some((*rank, sequence.sites.get(&site)?)))
    }

    /// Each position's row, from the lowest rank that has it.
    pub fn rows(&self, site: Site, role: TensorRole) -> Rows<&'a Row> {
        let mut rows = BTreeMap::new();
        for (&position, row) in self.at(site).flat_map(|(_, trace)| role.of(trace)) {
            rows.entry(position).or_insert(row);
        }
        rows
    }

    /// One more than the last position at which any layer's result was traced.
    pub fn traced_len(&self) -> usize {
        let layers = self.sites().into_iter().filter(|site| site.layer.is_some());
        let last =
            layers.filter_map(|site| self.rows(site, TensorRole::Result).into_keys().next_back());
        last.max().map_or(0, |last| last + 1)
    }

    /// The ranks that ran the case and traced no site.
    pub fn untraced_ranks(&self) -> Vec<Rank> {
        let untraced = self.ranks.iter().filter(|(_, sequence)| sequence.sites.is_empty());
        untraced.map(|(rank, _)| *rank).collect()
    }

    /// Finds a value that is not finite, even at a site or a token that the other run did not trace.
    pub fn not_finite(&self) -> Option<Finding> {
        let in_results = self.sites().into_iter().find_map(|site| {
            let mut rows = self.rows(site, TensorRole::Result).into_iter();
            rows.find(|(_, row)| !row.is_finite()).map(|(position, _)| (site, position))
        });
        let (site, position) = in_results.or_else(|| {
            let mut tops = self.ranks.iter().flat_map(|(_, sequence)| &sequence.top);
            let (next, _) = tops.find(|(_, top)| !top.is_finite())?;
            Some((Site::LOGITS, next.saturating_sub(1)))
        })?;
        let message = format!("{} is not finite at {site}, token {position}", self.run.label);
        Some(Finding::new(FindingKind::TraceDiffers, [], message).at(site).at_token(position))
    }

    /// Finds ranks that did not run the case, or that were fed different tokens from the rest.
    pub fn rank_mismatch(&self) -> Option<Finding> {
        let label = &self.run.label;
        let mut absent: Vec<Rank> = self.run.journals.keys().copied().collect();
        absent.retain(|rank| self.ranks.iter().all(|(ran, _)| ran != rank));
        if !absent.is_empty() {
            let message = format!("{} of {label} did not run the case", ranks(&absent));
            return Some(Finding::new(FindingKind::RankMissing, absent, message));
        }
        let vote = Vote::of(self.ranks.iter().map(|(rank, sequence)| (*rank, &sequence.tokens)));
        let dissent = vote.dissent()?;
        let at = dissent.odd.iter().zip(*dissent.usual).take_while(|(a, b)| a == b).count();
        let (odd, usual, tie_note) =
            (ranks(dissent.minority), ranks(dissent.majority), dissent.tie_note());
        let message =
            format!("{odd} of {label} had other tokens than {usual}, from token {at} on{tie_note}");
        let kind = if at < self.sequence.prompt_len {
            FindingKind::WrongPrompt
        } else {
            FindingKind::OutputDiffers
        };
        Some(Finding::new(kind, dissent.blamed, message).at_token(at))
    }

    /// Finds the first token at which the ranks' copies of a replicated tensor differ.
    pub fn replica_mismatch(&self, site: Site, role: TensorRole) -> Option<Finding> {
        self.rows(site, role).into_keys().find_map(|position| {
            let copy = |(rank, trace)| Some((rank, Replica(role.of(trace).get(&position)?)));
            let vote = Vote::of(self.at(site).filter_map(copy));
            let dissent = vote.dissent()?;
            let message = format!(
                "{} of {} had another {role} than {} at {site}, token {position}\n\
                 they differ by {:.1e}{}",
                ranks(dissent.minority),
                self.run.label,
                ranks(dissent.majority),
                dissent.odd.0.error(dissent.usual.0),
                dissent.tie_note()
            );
            let kind = match role {
                TensorRole::Result => FindingKind::WrongSum,
                TensorRole::Input => FindingKind::TraceDiffers,
            };
            Some(Finding::new(kind, dissent.blamed, message).at(site).at_token(position))
        })
    }
}
