//! The one checker. It computes again what ranks have computed, and measures how far they are from
//! it.
//!
//! A source says what the ranks had: [`ranks`] for tpgate's own, during a run or a replay,
//! [`recording`] for a tapped engine, and [`endpoint`] for a server's logprobs. It runs the [`reference`] on the inputs that they really had,
//! and makes a [`sample`] of each token. From there on all sources are alike. The [`yardstick`]
//! gives each sample its noise, [`series`] reduces the samples to readings, and [`causes`] tests
//! them for named causes. The measurements that result go to the judge.

mod causes;
mod choice;
mod downstream;
pub mod endpoint;
mod groups;
pub mod ranks;
pub mod recording;
pub mod reference;
mod sample;
mod series;
mod settings;
mod tested;
#[cfg(test)]
mod tests;
mod workers;
mod yardstick;

use anyhow::Result;
pub use downstream::Pools;
use rayon::prelude::*;
pub use workers::Workers;

/// A list for each of the ranks that are measured.
type ByRank<T> = Vec<Vec<T>>;

/// Working on several items `in_parallel` suits a CPU's cores, and not a GPU.
fn each<T: Send>(
    in_parallel: bool,
    items: Vec<T>,
    work: impl Fn(T) -> Result<()> + Sync,
) -> Result<()> {
    match in_parallel {
        true => items.into_par_iter().with_max_len(1).try_for_each(&work),
        false => items.into_iter().try_for_each(work),
    }
}
