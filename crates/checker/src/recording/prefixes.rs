//! Keeps one site's state behind a prefix, for the next request that has the same rows there.

use std::{collections::HashSet, sync::Mutex};

use tpgate_base::sync::lock;
use tpgate_evidence::tap::requests::{Pass, Request};

/// The first rows that begin more than one pass.
pub struct SharedStarts(HashSet<usize>);

impl SharedStarts {
    pub fn among(requests: &[&Request]) -> Self {
        let passes = requests.iter().flat_map(|it| &it.passes).filter(|it| it.has_prefix());
        let mut seen = HashSet::new();
        Self(
            passes
                .filter_map(|it| it.rows.first().copied())
                .filter(|it| !seen.insert(*it))
                .collect(),
        )
    }

    pub fn has(&self, pass: &Pass) -> bool {
        pass.rows.first().is_some_and(|it| self.0.contains(it))
    }
}

/// How many leading rows are the same.
pub fn common_length(a: &[usize], b: &[usize]) -> usize {
    const BLOCK: usize = 64;
    let length = a.len().min(b.len());
    let first = BLOCK
        * a.chunks_exact(BLOCK).zip(b.chunks_exact(BLOCK)).take_while(|(a, b)| a == b).count();
    (first..length).find(|at| a[*at] != b[*at]).unwrap_or(length)
}

struct Kept<T> {
    /// The seed of the perturbed run that it belongs to, if it does.
    seed: Option<u64>,
    rows: Vec<usize>,
    state: T,
}

/// A state is taken out while it is in use, so threads that work at once each come to have one.
pub struct Prefixes<T> {
    /// The latest comes last.
    kept: Mutex<Vec<Kept<T>>>,
    /// All but the latest are dropped as far as they have more rows than this.
    most_rows: usize,
}

impl<T> Prefixes<T> {
    /// `row_bytes` is what a state needs for each position.
    pub fn new(row_bytes: usize) -> Self {
        const BYTES: usize = 128 << 20;
        let most_rows = rayon::current_num_threads().min(16) * BYTES / row_bytes.max(1);
        Self { kept: Mutex::default(), most_rows }
    }

    /// The state that has the most of these rows, and how many. It may have other rows after those
    /// only if it `can_be_cut`.
    pub fn take(&self, seed: Option<u64>, rows: &[usize], can_be_cut: bool) -> Option<(T, usize)> {
        let kept = &mut *lock(&self.kept);
        let common = |it: &Kept<T>| common_length(&it.rows, rows);
        let is_usable = |it: &Kept<T>| it.seed == seed && (can_be_cut || it.rows == rows);
        let usable = kept.iter().enumerate().filter(|it| is_usable(it.1));
        let (count, at) = usable.map(|(at, it)| (common(it), at)).max().filter(|it| it.0 > 0)?;
        Some((kept.remove(at).state, count))
    }

    pub fn keep(&self, seed: Option<u64>, rows: &[usize], state: T) {
        // A cache grows by whole blocks, however few rows it has.
        const LEAST_ROWS: usize = 256;
        let (kept, mut total) = (&mut *lock(&self.kept), 0);
        let fits = kept.iter().rev().take_while(|it| {
            total += it.rows.len().max(LEAST_ROWS);
            total <= self.most_rows
        });
        let dropped = kept.len() - fits.count();
        kept.drain(..dropped);
        kept.push(Kept { seed, rows: rows.to_vec(), state });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_state_serves_only_its_own_seed_and_only_as_far_as_its_rows_are_the_same() {
        let prefixes = Prefixes::new(1);
        prefixes.keep(None, &[1, 2, 3], 'a');
        prefixes.keep(None, &[1, 2, 7, 8], 'b');
        prefixes.keep(Some(0), &[1, 2, 7, 9], 'c');
        assert_eq!(prefixes.take(None, &[5, 2], true), None);
        assert_eq!(prefixes.take(None, &[1, 2, 7, 9], false), None);
        assert_eq!(prefixes.take(None, &[1, 2, 7, 9], true), Some(('b', 3)));
        assert_eq!(prefixes.take(None, &[1, 2, 3], false), Some(('a', 3)));
        assert_eq!(prefixes.take(None, &[1], true), None);
    }
}
