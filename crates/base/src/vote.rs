//! Finds what is usual: majority votes, which decide who is blamed when ranks disagree, and medians.

use std::{cmp::Reverse, collections::BTreeMap};

use crate::ids::Rank;

/// The result of a vote: the distinct values, and the ranks that voted for each.
pub struct Vote<T> {
    /// Each value with the ranks that hold it. The value with the most votes comes first.
    pub groups: Vec<(T, Vec<Rank>)>,
    /// Whether the first two values have equally many votes.
    tie: bool,
}

impl<T> Vote<T> {
    /// Gives each rank one vote. Tied values stay in the order in which they first appeared.
    pub fn of(ballots: impl IntoIterator<Item = (Rank, T)>) -> Self
    where
        T: PartialEq,
    {
        let mut groups: Vec<(T, Vec<Rank>)> = Vec::new();
        for (rank, value) in ballots {
            match groups.iter_mut().find(|(known, _)| *known == value) {
                Some((_, ranks)) => ranks.push(rank),
                None => groups.push((value, vec![rank])),
            }
        }
        Self::sorted_by_votes(groups.into_iter().map(|group| (group.1.len(), group)).collect())
    }

    /// Counts ballots that have a weight and no rank, such as the lines of a log. Of two values
    /// with equally many votes, the larger comes first.
    pub fn weighted(ballots: impl IntoIterator<Item = (T, usize)>) -> Self
    where
        T: Ord,
    {
        let mut totals = BTreeMap::<T, usize>::new();
        for (value, weight) in ballots {
            *totals.entry(value).or_default() += weight;
        }
        let groups = totals.into_iter().rev().map(|(value, total)| (total, (value, Vec::new())));
        Self::sorted_by_votes(groups.collect())
    }

    fn sorted_by_votes(mut counted: Vec<(usize, (T, Vec<Rank>))>) -> Self {
        counted.sort_by_key(|(votes, _)| Reverse(*votes));
        let tie = matches!(&counted[..], [(first, _), (second, _), ..] if first == second);
        Self { groups: counted.into_iter().map(|(_, group)| group).collect(), tie }
    }

    /// The value with the most votes, even if another value has as many.
    pub fn leader(&self) -> Option<&T> {
        self.groups.first().map(|(value, _)| value)
    }

    /// The value that has more votes than any other. There is none in a tie.
    pub fn winner(&self) -> Option<&T> {
        self.leader().filter(|_| !self.tie)
    }

    /// The group that contains the lowest rank, however few votes it has.
    pub fn of_lowest_rank(&self) -> Option<&(T, Vec<Rank>)> {
        self.groups.iter().min_by_key(|(_, ranks)| ranks.first())
    }

    /// Who disagrees with whom, or `None` if all agree. In a tie, every rank is blamed.
    pub fn dissent(&self) -> Option<Dissent<'_, T>> {
        let [(usual, majority), (odd, minority), ..] = &self.groups[..] else { return None };
        let losers = self.groups.iter().skip(if self.tie { 0 } else { 1 });
        let mut blamed: Vec<Rank> = losers.flat_map(|(_, ranks)| ranks).copied().collect();
        blamed.sort();
        Some(Dissent { usual, majority, odd, minority, blamed, tie: self.tie })
    }
}

/// The two largest groups of a vote that was not unanimous, and the ranks that are blamed.
pub struct Dissent<'a, T> {
    /// The value with the most votes, which the ranks in `majority` hold.
    pub usual: &'a T,
    pub majority: &'a [Rank],
    /// The value in second place, which the ranks in `minority` hold.
    pub odd: &'a T,
    pub minority: &'a [Rank],
    pub blamed: Vec<Rank>,
    tie: bool,
}

/// Of two values in the middle, it is the larger.
pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut all = Vec::from_iter(values);
    all.sort_by(f64::total_cmp);
    all.get(all.len() / 2).copied()
}

pub const TIE: &str =
    "\nthe ranks are tied, so both sides are blamed; another rank would decide it";

impl<T> Dissent<'_, T> {
    /// The line to append to a finding's message if the vote was tied, or else an empty string.
    pub fn tie_note(&self) -> &'static str {
        if self.tie { TIE } else { "" }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn blamed(values: &str) -> Option<Vec<usize>> {
        let vote = Vote::of(Rank::all(values.len()).zip(values.chars()));
        Some(vote.dissent()?.blamed.iter().map(|rank| rank.0).collect())
    }

    #[test]
    fn the_minority_is_blamed_and_in_a_tie_everyone() {
        assert_eq!(blamed("aaa"), None);
        assert_eq!(blamed("baac"), Some(vec![0, 3]));
        assert_eq!(blamed("abbac"), Some(vec![0, 1, 2, 3, 4]));
    }

    #[test]
    fn weights_add_up_and_a_tie_has_a_leader_but_no_winner() {
        assert_eq!(Vote::weighted([('a', 2), ('b', 3), ('a', 2)]).winner(), Some(&'a'));
        let tied = Vote::weighted([('a', 2), ('b', 1), ('b', 1)]);
        assert_eq!((tied.leader(), tied.winner()), (Some(&'b'), None));
    }
}
