//! Finds the devices and links that are slow beside the fleet's median. One fast job clears each, since
//! a job can be slowed by any of its members or by chance.

use std::collections::BTreeMap;

use tpgate_evidence::ProbeCall;

use super::{
    GroupRun,
    cause::{Cause, Slot},
};

/// A device is slow if it is busy for this many times the median, and this many milliseconds more.
const SLOW_DEVICE: (f64, f64) = (1.5, 100.0);
/// A link is slow if it has less than this share of the median's bus bandwidth.
const SLOW_LINK: f64 = 0.5;

/// A measurement, and the median of those that are like it.
#[derive(Clone, Copy)]
pub struct Beside {
    pub own: f64,
    pub median: f64,
}

/// Compares each value with the median of its class, and keeps for each thing the comparison that has
/// the least `badness`.
fn best<T: Ord, C: Ord + Copy>(
    samples: Vec<(T, C, f64)>,
    badness: impl Fn(Beside) -> f64,
) -> BTreeMap<T, Beside> {
    let mut classes = BTreeMap::<C, Vec<f64>>::new();
    samples.iter().for_each(|(_, class, value)| classes.entry(*class).or_default().push(*value));
    classes.values_mut().for_each(|values| values.sort_by(f64::total_cmp));
    let mut best = BTreeMap::new();
    for (thing, class, own) in samples {
        let beside = Beside { own, median: classes[&class][classes[&class].len() / 2] };
        let kept = best.entry(thing).or_insert(beside);
        *kept = if badness(beside) < badness(*kept) { beside } else { *kept };
    }
    best.retain(|_, beside| badness(*beside) > 1.0);
    best
}

/// The slow devices, with their busy time in milliseconds.
pub fn devices(passed: &[&GroupRun]) -> BTreeMap<Slot, Beside> {
    let mut samples = Vec::new();
    for run in passed {
        let ranks = run.ended.iter().flat_map(|verdict| &verdict.ranks);
        samples.extend(
            run.slots.iter().zip(ranks).map(|(slot, it)| (*slot, run.slots.len(), it.busy_ms)),
        );
    }
    best(samples, |it| it.own / (SLOW_DEVICE.0 * it.median + SLOW_DEVICE.1))
}

/// The slow links between hosts, and pairs of devices in a host, with the bus bandwidth of their jobs'
/// largest all-reduce in bytes per second. Jobs within a host are compared only with each other.
pub fn links(passed: &[&GroupRun]) -> BTreeMap<Cause, Beside> {
    let mut samples = Vec::new();
    for run in passed {
        let ranks = run.ended.iter().flat_map(|verdict| &verdict.ranks);
        let largest =
            ranks.filter_map(|rank| rank.link.iter().rfind(|it| it.call == ProbeCall::AllReduce));
        let Some(slowest) = largest.map(|probe| probe.bus_bandwidth).min() else { continue };
        let spans_hosts = run.slots.iter().any(|slot| slot.host != run.slots[0].host);
        let links = Cause::links(&run.slots, !spans_hosts);
        samples.extend(links.map(|link| (link, spans_hosts, slowest as f64)));
    }
    best(samples, |it| SLOW_LINK * it.median / it.own)
}

#[cfg(test)]
mod tests {
    #[test]
    fn one_fast_job_clears_a_thing_and_classes_are_kept_apart() {
        let near = [('a', 0, 10.0), ('a', 0, 90.0), ('b', 0, 11.0), ('c', 0, 9.0), ('d', 0, 40.0)];
        let far = [('e', 1, 100.0), ('f', 1, 110.0)];
        let slow = super::best([&near[..], &far].concat(), |it| it.own / (2.0 * it.median));
        assert_eq!(
            Vec::from_iter(slow.iter().map(|(name, it)| (*name, it.own, it.median))),
            [('d', 40.0, 11.0)]
        );
    }
}
