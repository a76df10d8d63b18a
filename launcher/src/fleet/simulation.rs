//! Runs the search on simulated fleets, whose faults are known.

use std::collections::BTreeSet;

use tpgate_numerics::seeded::SplitMix64;

use super::{
    analysis::Analysis,
    cause::{Cause, Slot, Trial},
    conclusion::{Conclusion, conclude},
    schedule::next_round,
};

struct Found {
    conclusions: Vec<Conclusion>,
    passed: BTreeSet<Slot>,
    rounds: usize,
    has_failed: bool,
}

fn fleet(hosts: usize, each: usize) -> Vec<Slot> {
    (0..hosts).flat_map(|host| (0..each).map(move |index| Slot { host, index })).collect()
}

/// `job` gives the blamed ranks of a group that fails.
fn search(
    slots: &[Slot],
    group: usize,
    mut job: impl FnMut(&[Slot]) -> Option<Vec<usize>>,
) -> Found {
    let mut trials = Vec::<Trial>::new();
    for round in 0.. {
        let analysis = Analysis::new(slots, group, &trials);
        let groups = next_round(&analysis, round);
        if groups.is_empty() {
            let conclusions = conclude(&analysis).into_iter().map(|it| it.0).collect();
            let passed = slots.iter().copied().filter(|slot| analysis.has_passed(*slot)).collect();
            let has_failed = trials.iter().any(|trial| !trial.passed);
            return Found { conclusions, passed, rounds: round, has_failed };
        }
        let used = groups.concat();
        assert_eq!(BTreeSet::from_iter(&used).len(), used.len(), "a slot is in two groups");
        for slots in groups {
            let blamed = job(&slots);
            let (passed, blamed) = (blamed.is_none(), blamed.unwrap_or_default());
            trials.push(Trial { slots, passed, blamed, outvoted: false });
        }
    }
    unreachable!()
}

/// How a failed job's verdict is related to the truth.
#[derive(Clone, Copy, Debug)]
enum Blame {
    Right,
    Nobody,
    Neighbour,
}

const BLAMES: [Blame; 3] = [Blame::Right, Blame::Nobody, Blame::Neighbour];

fn with_faults(slots: &[Slot], group: usize, faults: &[Cause], blame: Blame) -> Found {
    search(slots, group, |group| {
        let applying = Cause::all(group);
        let fault = faults.iter().find(|fault| applying.contains(fault))?;
        let rank = group.iter().position(|slot| fault.names(*slot))?;
        Some(match blame {
            Blame::Right => vec![rank],
            Blame::Nobody => Vec::new(),
            Blame::Neighbour => vec![(rank + 1) % group.len()],
        })
    })
}

/// Asserts that the search proves exactly these faults if any job fails, and clears all other slots.
fn assert_proves(slots: &[Slot], group: usize, faults: &[Cause], blame: Blame) -> Found {
    let found = with_faults(slots, group, faults, blame);
    let what = format!("up to {:?}, groups of {group}, {blame:?}: {faults:?}", slots.last());
    let met = BTreeSet::from_iter(faults.iter().copied().filter(|_| found.has_failed));
    assert_eq!(
        found.conclusions,
        Vec::from_iter(met.into_iter().map(Conclusion::Proven)),
        "{what}"
    );
    let sound = slots.iter().filter(|slot| !faults.contains(&Cause::Device(**slot)));
    assert_eq!(found.passed, sound.copied().collect(), "{what}");
    found
}

#[test]
fn up_to_ten_bad_devices_among_1024_are_found_within_six_rounds() {
    let mut random = SplitMix64(18);
    for (count, blame) in [1, 10].into_iter().flat_map(|count| BLAMES.map(|it| (count, it))) {
        for (each, group) in [(8, 4), (8, 8), (1, 4)] {
            let slots = fleet(1024 / each, each);
            let bad = Vec::from_iter(
                (0..count).map(|_| Cause::Device(slots[random.bits() as usize % 1024])),
            );
            let found = assert_proves(&slots, group, &bad, blame);
            assert!(found.has_failed);
            assert!(found.rounds <= 6, "{} rounds for {bad:?}", found.rounds);
        }
    }
}

#[test]
fn any_one_or_two_bad_hosts_of_a_small_fleet_are_named_exactly() {
    for (hosts, each, group) in
        [(6, 1, 2), (6, 1, 3), (6, 1, 4), (7, 1, 3), (8, 1, 4), (6, 2, 4), (6, 2, 2)]
    {
        let slots = fleet(hosts, each);
        for (a, b) in (0..hosts).flat_map(|a| (a..hosts).map(move |b| (a, b))) {
            let bad = slots.iter().filter(|slot| [a, b].contains(&slot.host));
            let bad = Vec::from_iter(bad.copied().map(Cause::Device));
            for blame in BLAMES {
                assert!(assert_proves(&slots, group, &bad, blame).has_failed);
            }
        }
    }
}

#[test]
fn a_fault_of_the_network_is_named_once_a_job_has_met_it() {
    let slot = |host, index| Slot { host, index };
    for (hosts, each, group) in [(6, 1, 2), (6, 1, 3), (6, 2, 4), (8, 8, 4)] {
        let (slots, mut met) = (fleet(hosts, each), 0);
        let mut faults =
            Vec::from_iter((0..hosts).flat_map(|a| (a + 1..hosts).map(move |b| Cause::Link(a, b))));
        // A host that is smaller than a group never runs alone, so its network is not told from it.
        if each >= group {
            faults.extend([
                Cause::Network(2),
                Cause::Adapter(slot(3, 1)),
                Cause::Pair(slot(1, 0), slot(1, 1)),
            ]);
        }
        for (fault, blame) in faults.iter().flat_map(|fault| BLAMES.map(|it| (*fault, it))) {
            met += usize::from(assert_proves(&slots, group, &[fault], blame).has_failed);
        }
        assert!(2 * met > 3 * faults.len(), "only {met} of {} were met", 3 * faults.len());
    }
}

#[test]
fn a_fault_that_follows_the_rank_or_is_everywhere_names_no_device() {
    for (hosts, each, group) in
        [(2, 1, 2), (4, 1, 4), (6, 1, 2), (6, 1, 3), (6, 1, 4), (8, 8, 4), (1, 8, 4)]
    {
        let slots = fleet(hosts, each);
        for rank in 0..group {
            let found = search(&slots, group, |group| (rank < group.len()).then(|| vec![rank]));
            let wanted = Conclusion::Software(vec![rank]);
            assert_eq!(found.conclusions, [wanted], "{hosts} x {each}, {group}");
        }
        if slots.len() >= 4 {
            let found = search(&slots, group, |_| Some(Vec::new()));
            assert_eq!(found.conclusions, [Conclusion::Software(Vec::new())]);
        }
    }
}

#[test]
fn two_devices_cannot_be_told_apart() {
    let slots = fleet(2, 1);
    let both = Vec::from_iter(slots.iter().copied().map(Cause::Device));
    for blame in BLAMES {
        let found = with_faults(&slots, 2, &both[..1], blame);
        assert_eq!(found.conclusions, [Conclusion::OneOf(both.clone())]);
    }
}

#[test]
fn a_failure_that_never_comes_back_is_still_reported() {
    let (slots, mut jobs) = (fleet(6, 1), 0..);
    let found = search(&slots, 3, |_| (jobs.next() == Some(1)).then(|| vec![2]));
    assert_eq!(found.conclusions, [Conclusion::Intermittent(vec![slots[5]])]);
}
