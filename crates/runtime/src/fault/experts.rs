//! Faults in how tokens are routed, and in how they travel to their experts.

use anyhow::Result;
use tpgate_base::ids::Expert;
use tpgate_kernels::{Kernels, Tensor};
use tpgate_manifest::fault::Kind;
use tpgate_model::Tokens;
use tpgate_numerics::routing::Route;

use super::FaultInjector;

/// Takes an expert off the route of one token, or lists it twice. Returns whether any token had one.
fn miscount<'a>(kind: Kind, routes: impl Iterator<Item = &'a mut Route>) -> bool {
    let Some(route) = routes.filter(|route| !route.chosen().is_empty()).last() else {
        return false;
    };
    let first = route.experts.remove(0);
    if kind == Kind::DoubleToken {
        route.experts.splice(..0, [first; 2]);
    }
    true
}

impl FaultInjector<'_> {
    /// Exchanges each token's largest logit with its smallest.
    pub(super) fn misroute(&self, k: &dyn Kernels, logits: &Tensor) -> Result<Tensor> {
        let mut values = k.read(logits)?;
        for row in values.chunks_exact_mut(logits.cols) {
            let by_logit = |a: &usize, b: &usize| row[*a].total_cmp(&row[*b]);
            let ends = (0..row.len()).min_by(by_logit).zip((0..row.len()).max_by(by_logit));
            ends.into_iter().for_each(|(worst, best)| row.swap(worst, best));
        }
        self.substitute(k, logits, k.tensor(logits.rows, logits.cols, values)?)
    }

    /// The routes as the rank's experts follow them, if the fault changes those.
    pub(super) fn wrong_routes(&self, kind: Kind, correct: &[Route]) -> Option<Vec<Route>> {
        let mut routes = correct.to_vec();
        let mut scale = |factor: f64, affects: &dyn Fn(Expert) -> bool| {
            let all = routes.iter_mut().flat_map(|route| &mut route.experts);
            all.filter(|(expert, _)| affects(*expert))
                .for_each(|(_, weight)| *weight *= factor as f32);
        };
        match kind {
            Kind::ScaleExpert => scale(self.magnitude(2.0), &|it| {
                it.index().is_some_and(|it| self.affects_expert(it))
            }),
            Kind::DoubleShared => scale(self.parallelism.world as f64, &|it| it == Expert::Shared),
            Kind::DropToken | Kind::DoubleToken if !self.parallelism.expert_parallel => {
                miscount(kind, routes.iter_mut());
            }
            _ => return None,
        }
        Some(routes)
    }

    /// The tokens as the rank sends them to their experts, if the fault changes those.
    pub(super) fn wrong_dispatch(
        &self,
        k: &dyn Kernels,
        kind: Kind,
        correct: &Tokens,
    ) -> Result<Option<Tokens>> {
        let (mut tokens, count) = (correct.clone(), correct.rows.rows);
        let is_changed = match kind {
            Kind::DropToken | Kind::DoubleToken => {
                miscount(kind, tokens.routes.iter_mut().flatten())
            }
            Kind::WrongOwner => {
                tokens.routes.rotate_left(1);
                let moved = correct.routes[0].len();
                tokens.rows =
                    k.gather_rows(&correct.rows, &Vec::from_iter((moved..count).chain(0..moved)))?;
                count > 0 && self.parallelism.world > 1
            }
            _ => false,
        };
        is_changed.then(|| self.mark_fired());
        Ok(is_changed.then_some(tokens))
    }
}
