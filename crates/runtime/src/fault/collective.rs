//! Faults in an all-reduce.

use anyhow::Result;
use tpgate_evidence::Reduction;
use tpgate_kernels::{Kernels, Tensor};
use tpgate_manifest::fault::Kind;
use tpgate_model::Collective;

use super::Faulty;

impl Collective for Faulty<'_, &dyn Collective> {
    fn all_reduce(&self, k: &dyn Kernels, call: Reduction, partial: &Tensor) -> Result<Tensor> {
        let Faulty(inner, injector) = self;
        let sum = || inner.all_reduce(k, call, partial);
        let has_peers = injector.world > 1;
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
