//! Chooses the tokens on which the audit tests the causes that are costly.

use std::collections::BTreeSet;

use tpgate_evidence::{
    measurement::Phase,
    tap::requests::{Pass, Request},
};

use super::pass::phases;

/// A shorter phase would show too little to be worth testing for being the newest.
const MIN_NEWEST_ROWS: usize = 32;

/// The phases in which the causes that cost more runs of a block are sought. Such a cause is a
/// setting of the whole engine, so the longest and the newest of each kind stand for the others.
pub struct Probed(BTreeSet<(usize, Phase)>);

impl Probed {
    pub fn among(requests: &[&Request]) -> Self {
        let mut all = Vec::new();
        for request in requests {
            for pass in request.passes.iter().filter(|pass| pass.has_prefix()) {
                let row = pass.rows[pass.first_own];
                for (phase, positions) in phases(request, pass) {
                    all.push((phase, positions.len(), row));
                }
            }
        }
        let of_phase = |phase: Phase| {
            let own = all.iter().filter(move |it| it.0 == phase);
            let newest = own.clone().filter(|it| it.1 >= MIN_NEWEST_ROWS).max_by_key(|it| it.2);
            own.max().into_iter().chain(newest).map(move |it| (it.2, phase))
        };
        let kinds = [Phase::Prefill, Phase::Decode, Phase::AfterCacheHit];
        Self(kinds.into_iter().flat_map(of_phase).collect())
    }

    pub fn has(&self, pass: &Pass, phase: Phase) -> bool {
        self.0.contains(&(pass.rows[pass.first_own], phase))
    }
}
