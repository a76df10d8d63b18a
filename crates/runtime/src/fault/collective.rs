//! Faults in a collective call.

use anyhow::Result;
use tpgate_evidence::{AllToAll, Leg, Reduction};
use tpgate_kernels::{Kernels, Tensor};
use tpgate_manifest::fault::Kind;
use tpgate_model::{Collective, Tokens};

use super::Faulty;

impl Collective for Faulty<'_, &dyn Collective> {
    fn all_to_all(&self, k: &dyn Kernels, call: AllToAll, outgoing: &Tokens) -> Result<Tokens> {
        let Faulty(inner, injector) = self;
        let fault = injector.active_fault().map(|kind| (kind, call.leg));
        let wrong = match fault {
            Some((kind, Leg::Dispatch)) => injector.wrong_dispatch(k, kind, outgoing)?,
            _ => None,
        };
        let mut received = inner.all_to_all(k, call, wrong.as_ref().unwrap_or(outgoing))?;
        if let Some((Kind::CorruptDispatch, Leg::Dispatch) | (Kind::CorruptCombine, Leg::Combine)) =
            fault
        {
            received.rows =
                injector.edit_one(k, &received.rows, |value| value + injector.magnitude(1.0))?;
        }
        Ok(received)
    }

    fn all_reduce(&self, k: &dyn Kernels, call: Reduction, partial: &Tensor) -> Result<Tensor> {
        let Faulty(inner, injector) = self;
        let sum = || inner.all_reduce(k, call, partial);
        let has_peers = injector.parallelism.world > 1;
        match injector.active_fault().filter(|_| has_peers) {
            Some(Kind::ZeroBuffer) => injector.edit(k, &sum()?, |_, _| 0.0),
            Some(Kind::WrongElement) => {
                injector.edit_one(k, &sum()?, |value| value + injector.magnitude(1.0))
            }
            Some(Kind::SwapResult) => injector.swap_columns(k, &sum()?),
            Some(Kind::CancelResult) => injector.add_cancelling_errors(k, &sum()?),
            Some(Kind::PartialSum) => {
                let own = k.read(partial)?;
                injector.edit(k, &sum()?, |at, value| value - f64::from(own[at]))
            }
            Some(Kind::SkipCollective) => {
                injector.mark_fired();
                Ok(partial.clone())
            }
            Some(Kind::WrongSize) => {
                injector.mark_fired();
                inner.all_reduce(k, Reduction { elements: call.elements - 1, ..call }, partial)
            }
            _ => sum(),
        }
    }
}
