//! Keeps digests of the rows that a rank sends and receives under expert parallelism.

use std::ops::Range;

use anyhow::Result;
use tpgate_base::ids::Rank;
use tpgate_checker::ranks::dispatch::Transfer;
use tpgate_kernels::{Kernels, Tensor};
use tpgate_model::{Exchange, Tokens};
use tpgate_numerics::SketchKey;

use super::SiteBuffer;

/// A row has another index on each rank, so the digests must not depend on it.
fn digests(k: &dyn Kernels, rows: &Tensor) -> Result<Vec<u64>> {
    Ok(k.summarize(rows, SketchKey::Fixed)?.iter().map(|row| row.digest).collect())
}

fn transfers(k: &dyn Kernels, tokens: &Tokens) -> Result<Vec<Transfer>> {
    let by_peer = Rank::all(tokens.routes.len()).zip(&tokens.routes);
    let routes =
        by_peer.flat_map(|(peer, routes)| routes.iter().map(move |route| (peer, route.clone())));
    Ok(routes
        .zip(digests(k, &tokens.rows)?)
        .map(|((peer, route), digest)| Transfer { peer, route, digest })
        .collect())
}

impl SiteBuffer {
    pub(super) fn add_exchange(
        &mut self,
        k: &dyn Kernels,
        exchange: &Exchange,
        step: Range<usize>,
    ) -> Result<()> {
        let experts = &mut self.summaries.experts;
        experts.inputs.extend(digests(k, exchange.input)?);
        experts.arrived.extend(transfers(k, exchange.arrived)?);
        experts.returned.extend(transfers(k, exchange.returned)?);
        experts.collected.extend(transfers(k, exchange.collected)?);
        self.partials.push(exchange.returned.scatter(k, step)?);
        Ok(())
    }
}
