//! Ranks grouped by what they hold.

use tpgate_base::ids::Rank;

pub struct Vote<T> {
    /// Largest first; equal ones in the order of their first ranks.
    pub groups: Vec<(T, Vec<Rank>)>,
}

impl<T: PartialEq> Vote<T> {
    pub fn of(ballots: impl IntoIterator<Item = (Rank, T)>) -> Self {
        let mut groups: Vec<(T, Vec<Rank>)> = Vec::new();
        for (rank, value) in ballots {
            match groups.iter_mut().find(|(known, _)| *known == value) {
                Some((_, ranks)) => ranks.push(rank),
                None => groups.push((value, vec![rank])),
            }
        }
        groups.sort_by_key(|(_, ranks)| std::cmp::Reverse(ranks.len()));
        Self { groups }
    }

    pub fn leader(&self) -> Option<&T> {
        self.groups.first().map(|(value, _)| value)
    }

    /// `None` if all agree.
    pub fn dissent(&self) -> Option<Dissent<'_, T>> {
        let [(usual, majority), (odd, second), ..] = &self.groups[..] else { return None };
        let tie = majority.len() == second.len();
        let losers = self.groups.iter().skip(if tie { 0 } else { 1 });
        let mut blamed: Vec<Rank> = losers.flat_map(|(_, ranks)| ranks).copied().collect();
        blamed.sort();
        Some(Dissent { usual, majority, odd, minority: second, blamed, tie })
    }
}

/// The two largest groups of a vote, and everyone who lost it.
pub struct Dissent<'a, T> {
    pub usual: &'a T,
    pub majority: &'a [Rank],
    pub odd: &'a T,
    pub minority: &'a [Rank],
    pub blamed: Vec<Rank>,
    tie: bool,
}

pub const TIE: &str =
    "\nthe ranks are tied, so both sides are blamed; another rank would decide it";

impl<T> Dissent<'_, T> {
    /// A line to end a message with.
    pub fn caveat(&self) -> &'static str {
        if self.tie { TIE } else { "" }
    }
}
