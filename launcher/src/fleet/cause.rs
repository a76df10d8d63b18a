//! The jobs that a fleet has run, and the faults that could make one of them fail.

use std::collections::BTreeSet;

/// One device: a host's place in the hostfile, and the device's place in that host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Slot {
    pub host: usize,
    pub index: usize,
}

/// The result of one job.
#[derive(Clone, Debug)]
pub struct Trial {
    /// In rank order.
    pub slots: Vec<Slot>,
    pub passed: bool,
    /// The ranks that its verdict blames. It is empty if that names none or all of them.
    pub blamed: Vec<usize>,
    /// Whether it passed by itself, and failed only by giving another result than most jobs.
    pub outvoted: bool,
}

impl Trial {
    pub fn blames(&self, slot: Slot) -> bool {
        self.blamed.iter().any(|&rank| self.slots.get(rank) == Some(&slot))
    }
}

/// A fault that fails every job that it applies to. The lower end of a pair comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Cause {
    Device(Slot),
    /// A device that fails only in jobs that span hosts, as when its own network adapter is bad.
    Adapter(Slot),
    /// A host that fails only in jobs that span hosts.
    Network(usize),
    /// Two devices that fail only together.
    Pair(Slot, Slot),
    /// Two hosts that fail only together.
    Link(usize, usize),
}

impl Cause {
    /// Every cause that applies to a job on these slots, the simplest first.
    pub fn all(slots: &[Slot]) -> BTreeSet<Self> {
        let mut all = BTreeSet::new();
        (0..slots.len()).for_each(|at| all.extend(Self::added(&slots[..at], slots[at])));
        all
    }

    /// The links between hosts that a job on these slots uses and, if `within_host`, its pairs too.
    pub fn links(slots: &[Slot], within_host: bool) -> impl Iterator<Item = Self> {
        Self::all(slots).into_iter().filter(move |cause| {
            matches!(cause, Self::Link(..)) || within_host && matches!(cause, Self::Pair(..))
        })
    }

    /// The causes that apply once `new` joins `group`. It may repeat some that applied before.
    pub fn added(group: &[Slot], new: Slot) -> impl Iterator<Item = Self> {
        let with = move |&old: &Slot| {
            let (a, b) = (old.min(new), old.max(new));
            let across = [
                Self::Adapter(a),
                Self::Adapter(b),
                Self::Network(a.host),
                Self::Network(b.host),
                Self::Link(a.host, b.host),
            ];
            across.into_iter().filter(move |_| a.host != b.host).chain([Self::Pair(a, b)])
        };
        group.iter().flat_map(with).chain([Self::Device(new)])
    }

    /// How much must come together for it to show. A failure is put down to the lowest level that
    /// can explain it.
    pub fn level(self) -> usize {
        match self {
            Self::Device(_) => 0,
            Self::Adapter(_) | Self::Network(_) => 1,
            Self::Pair(..) | Self::Link(..) => 2,
        }
    }

    /// The hosts that it names, each with its device unless it names all of the host.
    pub fn ends(self) -> Vec<(usize, Option<usize>)> {
        let end = |slot: Slot| (slot.host, Some(slot.index));
        match self {
            Self::Device(slot) | Self::Adapter(slot) => vec![end(slot)],
            Self::Network(host) => vec![(host, None)],
            Self::Pair(a, b) => vec![end(a), end(b)],
            Self::Link(a, b) => vec![(a, None), (b, None)],
        }
    }

    pub fn names(self, slot: Slot) -> bool {
        self.ends()
            .iter()
            .any(|&(host, index)| host == slot.host && index.is_none_or(|it| it == slot.index))
    }

    /// The same fault, if it were in the whole of each host that it names.
    pub fn widened(self) -> Self {
        match self {
            Self::Adapter(slot) => Self::Network(slot.host),
            Self::Pair(a, b) if a.host != b.host => Self::Link(a.host, b.host),
            other => other,
        }
    }
}
