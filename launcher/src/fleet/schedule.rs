//! Chooses the groups of a fleet's next round.
//!
//! Each cause that is still possible gets a job in which no other one applies, with partners that have
//! passed. In the first rounds, the slots that are left over are grouped so that new hosts meet.

use std::collections::{BTreeSet, HashSet};

use tpgate_base::digest::Digest;

use super::{
    analysis::Analysis,
    cause::{Cause, Slot},
};

/// How many rounds may follow those in which all slots run.
const MAX_MORE_ROUNDS: usize = 10;
/// How many free slots are weighed for each place in a group.
const CHOICES: usize = 24;
/// How often a group is run, in different orders, if nothing but chance can explain its failure.
const MAX_REPEATS: usize = 3;

/// The number of rounds in which all slots run.
fn survey_rounds(slots: usize) -> usize {
    (1 + slots.max(1).ilog(4) as usize).max(3)
}

/// What a job shows to work: each pair of hosts in it, and each pair of devices within a host.
fn links(causes: impl IntoIterator<Item = Cause>) -> impl Iterator<Item = Cause> {
    causes.into_iter().filter(|cause| cause.level() == 2 && cause.widened() == *cause)
}

struct Round<'a> {
    analysis: &'a Analysis<'a>,
    number: usize,
    /// The slots that no group has yet, in the order in which they are tried.
    free: Vec<Slot>,
    /// A job to which one of these applies would say nothing about anything else.
    avoided: BTreeSet<Cause>,
    met: HashSet<Cause>,
    groups: Vec<Vec<Slot>>,
}

/// Returns no group once nothing more can be learned. `number` counts from 0.
pub fn next_round(analysis: &Analysis, number: usize) -> Vec<Vec<Slot>> {
    let Analysis { slots, trials, open, proven, intermittent, .. } = analysis;
    let surveys = survey_rounds(slots.len());
    if number >= surveys + MAX_MORE_ROUNDS {
        return Vec::new();
    }
    let mut free = slots.to_vec();
    if number > 0 {
        let order = |slot: &Slot| Digest::of(&[number, slot.host, slot.index]);
        free.sort_by_cached_key(|slot| (analysis.has_passed(*slot), order(slot)));
    }
    let unsound = intermittent.keys().map(|&slot| Cause::Device(slot));
    let avoided = open.values().flatten().chain(proven).copied().chain(unsound).collect();
    let met = trials.iter().flat_map(|trial| links(Cause::all(&trial.slots))).collect();
    let mut round = Round { analysis, number, free, avoided, met, groups: Vec::new() };
    if number == 0 {
        round.groups = slots.chunks_exact(analysis.group).map(<[Slot]>::to_vec).collect();
    } else if trials.iter().all(|trial| !trial.passed) {
        round.seek_a_pass();
    } else {
        round.diagnose(analysis.group);
        round.survey(analysis.group, number < surveys);
        // A small fleet may lack the partners for a whole group.
        for size in (2..analysis.group).rev() {
            if round.groups.is_empty() {
                round.diagnose(size);
                round.survey(size, false);
            }
        }
    }
    round.groups
}

impl Round<'_> {
    fn times_run(&self, group: &[Slot]) -> usize {
        let is_same = |slots: &[Slot]| {
            slots.len() == group.len() && slots.iter().all(|it| group.contains(it))
        };
        self.analysis.trials.iter().filter(|trial| is_same(&trial.slots)).count()
    }

    /// The ranks move on in each round, so that a fault of one rank does not seem to be a device's.
    /// A host's ranks stay consecutive.
    fn add(&mut self, mut group: Vec<Slot>) {
        self.free.retain(|slot| !group.contains(slot));
        group.sort();
        let turn = self.number % group.len();
        group.rotate_left(turn);
        let hosts = Vec::from_iter(group.iter().map(|slot| slot.host));
        group.sort_by_key(|slot| hosts.iter().position(|host| *host == slot.host));
        self.met.extend(links(Cause::all(&group)));
        self.groups.push(group);
    }

    /// While nothing has passed, the slots with the least blame run together. If blame is no guide, the
    /// groups are made smaller.
    fn seek_a_pass(&mut self) {
        let Analysis { trials, group, .. } = *self.analysis;
        let follows_rank = self.analysis.followed_ranks().is_some();
        if self.number >= if follows_rank { 3 } else { 5 } {
            return;
        }
        let has_blame = trials.iter().any(|trial| !trial.blamed.is_empty());
        let size = if follows_rank || has_blame && self.number == 1 { group } else { 2 };
        let mut order = self.free.clone();
        order.sort_by_cached_key(|slot| trials.iter().filter(|trial| trial.blames(*slot)).count());
        for group in order.chunks_exact(size) {
            if self.times_run(group) < MAX_REPEATS {
                self.add(group.to_vec());
            }
        }
    }

    /// Adds free slots to `group` until it has `size`. None may bring in an avoided cause, apart from
    /// forms of `tested`. Of the first that would do, it takes the one with the lowest `cost`.
    fn fill(
        &self,
        mut group: Vec<Slot>,
        size: usize,
        tested: Option<Cause>,
        cost: impl Fn(&[Slot], Slot) -> usize,
    ) -> Option<Vec<Slot>> {
        let is_tested = |cause: &Cause| tested.is_some_and(|it| it.widened() == cause.widened());
        let has_own = Cause::all(&group);
        let is_harmless = |cause: Cause| {
            !self.avoided.contains(&cause) || is_tested(&cause) || has_own.contains(&cause)
        };
        while group.len() < size {
            let fits = |slot: &&Slot| {
                !group.contains(slot) && Cause::added(&group, **slot).all(is_harmless)
            };
            // Few slots have already passed with both ends of a link, so its test weighs them all.
            let count = if tested.is_some_and(|it| it.level() == 2) { usize::MAX } else { CHOICES };
            let choices = self.free.iter().filter(fits).take(count);
            group.push(*choices.min_by_key(|slot| cost(&group, **slot))?);
        }
        Some(group)
    }

    /// A job to which `cause` applies. It has as little as it can in common with the cause's failures.
    fn test_of(&self, cause: Cause, size: usize) -> Option<Vec<Slot>> {
        let analysis = self.analysis;
        let before = analysis.possible[&cause].iter().flat_map(|&at| &analysis.trials[at].slots);
        let overlap = |slot: Slot| {
            let same_host = before.clone().filter(|it| it.host == slot.host && !cause.names(**it));
            same_host.count() + 2 * before.clone().filter(|it| **it == slot).count()
        };
        let mut group = Vec::new();
        for (host, index) in cause.ends() {
            let is_usable = |slot: &&Slot| {
                let is_sound = cause.level() == 0 || !self.avoided.contains(&Cause::Device(**slot));
                slot.host == host && index.is_none_or(|it| it == slot.index) && is_sound
            };
            group.push(*self.free.iter().filter(is_usable).min_by_key(|slot| overlap(**slot))?);
        }
        let cost = |group: &[Slot], slot: Slot| {
            let stays_in_host = cause.level() == 1 && group.iter().all(|it| it.host == slot.host);
            // Each untried link in the test of a link would be another explanation for its failure.
            let is_untried = |other: &Cause| {
                other.widened() != cause.widened() && !analysis.is_ruled_out(*other)
            };
            let untried =
                Cause::added(group, slot).filter(|_| cause.level() == 2).filter(is_untried);
            overlap(slot)
                + 20 * untried.count()
                + 100 * usize::from(!analysis.has_passed(slot))
                + 1000 * usize::from(stays_in_host)
        };
        let group = self.fill(group, size, Some(cause), cost)?;
        let repeats = if analysis.isolating(cause) < 2 { MAX_REPEATS - 1 } else { 1 };
        (Cause::all(&group).contains(&cause) && self.times_run(&group) < repeats).then_some(group)
    }

    fn diagnose(&mut self, size: usize) {
        let Analysis { trials, open, possible, .. } = self.analysis;
        let is_blamed = |cause: &Cause| {
            let blames = |at: &usize| {
                let trial = &trials[*at];
                trial.blamed.is_empty()
                    || trial.slots.iter().any(|it| trial.blames(*it) && cause.names(*it))
            };
            possible[cause].iter().any(blames) || possible[cause].len() > 1
        };
        let causes = BTreeSet::from_iter(open.values().flatten().copied());
        // Devices that failed once, and were not blamed, most likely pass together.
        let device =
            |cause: &Cause| if let Cause::Device(slot) = cause { Some(*slot) } else { None };
        let unblamed = Vec::from_iter(causes.iter().filter(|it| !is_blamed(it)).filter_map(device));
        for together in unblamed.chunks(size) {
            let cost = |_: &[Slot], slot| usize::from(!self.analysis.has_passed(slot));
            self.fill(together.to_vec(), size, None, cost)
                .into_iter()
                .for_each(|group| self.add(group));
        }
        // The wider form of a cause comes first, since its pass rules out more.
        let mut causes = Vec::from_iter(causes);
        causes.sort_by_key(|it| {
            // A link that has failed twice leaves its ends to the tests that can clear its rivals.
            let can_wait =
                self.analysis.isolating(*it) >= 2 || it.level() == 2 && possible[it].len() >= 2;
            (it.level(), can_wait, !is_blamed(it), it.widened() != *it)
        });
        for cause in causes {
            self.test_of(cause, size).into_iter().for_each(|group| self.add(group));
        }
        for (&at, _) in open.iter().filter(|(_, causes)| causes.is_empty()) {
            let group = &trials[at].slots;
            if group.iter().all(|slot| self.free.contains(slot))
                && self.times_run(group) < MAX_REPEATS
            {
                self.add(group.clone());
            }
        }
    }

    /// Groups the slots that have never passed and, if `all` is set, any others that can meet anew.
    fn survey(&mut self, size: usize, all: bool) {
        let analysis = self.analysis;
        for first in self.free.clone() {
            let is_due = all || !analysis.has_passed(first);
            if !is_due
                || self.avoided.contains(&Cause::Device(first))
                || !self.free.contains(&first)
            {
                continue;
            }
            let cost = |group: &[Slot], slot: Slot| {
                let of_pair = |other: &Slot| {
                    let link = Cause::Pair(slot.min(*other), slot.max(*other)).widened();
                    2 * usize::from(self.met.contains(&link)) + usize::from(other.host == slot.host)
                };
                group.iter().map(of_pair).sum::<usize>() + usize::from(analysis.has_passed(slot))
            };
            let Some(group) = self.fill(vec![first], size, None, cost) else { continue };
            let has_news = group.iter().any(|slot| !analysis.has_passed(*slot))
                || links(Cause::all(&group)).any(|link| !self.met.contains(&link));
            if has_news {
                self.add(group);
            }
        }
    }
}
