//! Faults in an all-reduce.

use anyhow::Result;
use tpgate_evidence::Reduction;
use tpgate_kernels::{Kernels, Tensor};
use tpgate_manifest::fault::Kind;
use tpgate_model::Collective;

use super::Faulty;

impl Collective for Faulty<'_, &dyn Collective> {
    fn all_reduce(&self, k: &dyn Kernels, call: Reduction, partial: &Tensor) -> Result<Tensor> {
        let Faulty(inner, saboteur) = self;
        let sum = || inner.all_reduce(k, call, partial);
        let together = saboteur.world > 1;
        match saboteur.due().filter(|_| together) {
            Some(Kind::ZeroBuffer) => saboteur.edit(k, &sum()?, |_, _| 0.0),
            Some(Kind::WrongElement) => {
                saboteur.edit_one(k, &sum()?, |value| value + saboteur.by(1.0))
            }
            Some(Kind::PartialSum) => {
                let own = k.read(partial)?;
                saboteur.edit(k, &sum()?, |at, value| value - f64::from(own[at]))
            }
            Some(Kind::SkipCollective) => {
                saboteur.fire();
                Ok(partial.clone())
            }
            Some(Kind::WrongSize) => {
                saboteur.fire();
                inner.all_reduce(k, Reduction { elements: call.elements - 1, ..call }, partial)
            }
            _ => sum(),
        }
    }
}
