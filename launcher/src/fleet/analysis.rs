//! Works out, from the jobs so far, which causes are proven and which failures are still open.
//!
//! A pass rules out every cause that applies to its job. A cause is proven once it is all that is left
//! for two failures, and no other cause applies to all of its failures. The ranks that a verdict blames
//! only guide the search, since a bad device can make another look wrong.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::cause::{Cause, Slot, Trial};

pub struct Analysis<'a> {
    /// The slots of the hosts that can start a rank.
    pub slots: &'a [Slot],
    /// The number of ranks in a job.
    pub group: usize,
    pub trials: &'a [Trial],
    ruled_out: HashSet<Cause>,
    /// The causes that no pass has ruled out, each with the failures that it applies to.
    pub possible: BTreeMap<Cause, Vec<usize>>,
    pub proven: Vec<Cause>,
    /// The failures that no proven cause explains, each with its simplest possible causes.
    pub open: BTreeMap<usize, Vec<Cause>>,
    /// Devices that have passed, but were blamed alone in failures that no one cause explains.
    pub intermittent: BTreeMap<Slot, Vec<usize>>,
}

impl<'a> Analysis<'a> {
    pub fn new(slots: &'a [Slot], group: usize, trials: &'a [Trial]) -> Self {
        let passes = trials.iter().filter(|trial| trial.passed);
        let ruled_out: HashSet<Cause> = passes.flat_map(|trial| Cause::all(&trial.slots)).collect();
        // With one slot on a host, a cause and its widened form are the same thing.
        let shared: HashSet<usize> =
            slots.iter().filter(|it| it.index > 0).map(|it| it.host).collect();
        let is_distinct = |cause: &Cause| {
            cause.widened() == *cause || cause.ends().iter().any(|(host, _)| shared.contains(host))
        };
        let (mut possible, mut open) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
        for (at, trial) in trials.iter().enumerate().filter(|(_, trial)| !trial.passed) {
            let all = Cause::all(&trial.slots).into_iter();
            let mut left =
                Vec::from_iter(all.filter(|it| !ruled_out.contains(it)).filter(is_distinct));
            left.iter().for_each(|cause| possible.entry(*cause).or_default().push(at));
            let lowest = left.first().map(|cause| cause.level());
            left.retain(|cause| Some(cause.level()) == lowest);
            open.insert(at, left);
        }
        let (proven, intermittent) = Default::default();
        let mut analysis =
            Self { slots, group, trials, ruled_out, possible, proven, open, intermittent };
        analysis.find_intermittent();
        analysis.prove();
        analysis
    }

    pub fn has_passed(&self, slot: Slot) -> bool {
        self.is_ruled_out(Cause::Device(slot))
    }

    pub fn is_ruled_out(&self, cause: Cause) -> bool {
        self.ruled_out.contains(&cause)
    }

    fn find_intermittent(&mut self) {
        let mut blamed = BTreeMap::<Slot, Vec<usize>>::new();
        for (&at, causes) in &self.open {
            let trial = &self.trials[at];
            if let ([rank], None | Some(1..)) =
                (&trial.blamed[..], causes.first().map(|it| it.level()))
            {
                blamed.entry(trial.slots[*rank]).or_default().push(at);
            }
        }
        for (slot, failures) in blamed {
            let ranks = BTreeSet::from_iter(failures.iter().map(|&at| self.trials[at].blamed[0]));
            let explains_all = |all: &Vec<usize>| failures.iter().all(|at| all.contains(at));
            if ranks.len() > 1 && !self.possible.values().any(explains_all) {
                self.open.retain(|at, _| !failures.contains(at));
                self.intermittent.insert(slot, failures);
            }
        }
    }

    /// The other causes that apply to every failure that this one does. A failure that has a bad device
    /// in it needs no other cause, unless a second device or host was there each time.
    pub fn rivals(&self, cause: Cause) -> Vec<Cause> {
        let own = &self.possible[&cause];
        let is_rival = |other: &Cause| {
            let counts = cause.level() > 0 || other.level() != 1;
            let all = self.possible.get(other);
            *other != cause
                && counts
                && all.is_some_and(|all| own.iter().all(|at| all.contains(at)))
        };
        Cause::all(&self.trials[own[0]].slots).into_iter().filter(is_rival).collect()
    }

    /// The open failures for which nothing is left but this cause, or a wider or narrower form of it.
    pub fn isolating(&self, cause: Cause) -> usize {
        let isolates = |causes: &&Vec<Cause>| {
            causes.contains(&cause) && causes.iter().all(|other| other.widened() == cause.widened())
        };
        self.possible[&cause].iter().filter_map(|at| self.open.get(at)).filter(isolates).count()
    }

    fn prove(&mut self) {
        for cause in BTreeSet::from_iter(self.open.values().flatten().copied()) {
            if self.isolating(cause) >= 2 && self.rivals(cause).is_empty() {
                self.open.retain(|at, _| !self.possible[&cause].contains(at));
                self.proven.push(cause);
            }
        }
    }

    fn full_size(&self) -> impl Iterator<Item = (usize, &Trial)> {
        self.trials.iter().enumerate().filter(|(_, trial)| trial.slots.len() == self.group)
    }

    /// The ranks that every job of the full size blames, although other devices have had those ranks.
    pub fn followed_ranks(&self) -> Option<&[usize]> {
        let (_, first) = self.full_size().next()?;
        let slot = |trial: &Trial| trial.blamed.first().map(|&rank| trial.slots[rank]);
        let is_alike = |(_, trial): (usize, &Trial)| !trial.passed && trial.blamed == first.blamed;
        let has_moved = self.full_size().any(|(_, trial)| slot(trial) != slot(first));
        (has_moved && self.full_size().all(is_alike)).then_some(&first.blamed)
    }

    /// Whether the open failures come from what all hosts share. No job of the full size has passed,
    /// and either the blame follows the rank or jobs with no device in common have failed.
    pub fn is_software(&self) -> bool {
        let failures = || self.open.keys().map(|&at| &self.trials[at]);
        let are_apart = |a: &Trial, b: &Trial| a.slots.iter().all(|slot| !b.slots.contains(slot));
        let fails_everywhere = failures().any(|a| failures().any(|b| are_apart(a, b)));
        !self.open.is_empty()
            && !self.trials.iter().any(|trial| trial.outvoted)
            && self.full_size().all(|(_, trial)| !trial.passed)
            && (self.followed_ranks().is_some() || fails_everywhere && self.proven.is_empty())
    }
}
