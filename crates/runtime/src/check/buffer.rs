//! What a rank keeps of one site while a window is open, and the summaries that it makes of that.

use anyhow::Result;
use tpgate_checker::ranks::SiteSummaries;
use tpgate_kernels::{Kernels, Tensor};
use tpgate_numerics::{SketchKey, Summary};

/// One site's partials and all-reduce results in the open window, with one tensor for each step.
pub struct SiteBuffer {
    pub partials: Vec<Tensor>,
    pub results: Vec<Tensor>,
    pub summaries: SiteSummaries,
    /// The summaries for `diff`. Traces of different runs are compared, so these have no key.
    pub traced_partials: Vec<Summary>,
    pub traced_results: Vec<Summary>,
    /// The key of the window's first row.
    key: SketchKey,
    /// How many of the window's first rows are traced, of the partials and of the results.
    traced_rows: [usize; 2],
    summarized_steps: usize,
}

impl SiteBuffer {
    pub fn new(key: SketchKey, traced_rows: [usize; 2]) -> Self {
        let (partials, results, summaries, traced_partials, traced_results) = Default::default();
        Self {
            partials,
            results,
            summaries,
            traced_partials,
            traced_results,
            key,
            traced_rows,
            summarized_steps: 0,
        }
    }
}

/// Summarises the steps that were added to the buffers since the last call. A GPU sends all the
/// summaries back in one copy.
pub fn summarize<'a>(
    k: &dyn Kernels,
    buffers: impl IntoIterator<Item = &'a mut SiteBuffer>,
) -> Result<()> {
    // Each tensor has the index of the list that its summaries go to, and how long that may grow.
    let (mut tensors, mut destinations, mut lists) = (Vec::new(), Vec::new(), Vec::new());
    for buffer in buffers {
        let mut row = buffer.summaries.results.len();
        let steps = buffer.partials.iter().zip(&buffer.results).skip(buffer.summarized_steps);
        for (partial, result) in steps {
            for (index, tensor) in [partial, result].into_iter().enumerate() {
                tensors.push((tensor, buffer.key.skip(row)));
                destinations.push((lists.len() + index, usize::MAX));
                if row < buffer.traced_rows[index] {
                    tensors.push((tensor, SketchKey::Fixed));
                    destinations.push((lists.len() + 2 + index, buffer.traced_rows[index]));
                }
            }
            row += partial.rows;
            buffer.summarized_steps += 1;
        }
        lists.extend([
            &mut buffer.summaries.partials,
            &mut buffer.summaries.results,
            &mut buffer.traced_partials,
            &mut buffer.traced_results,
        ]);
    }
    let mut rows = k.summarize_all(&tensors)?.into_iter();
    for ((tensor, _), (list, limit)) in tensors.into_iter().zip(destinations) {
        lists[list].extend(rows.by_ref().take(tensor.rows));
        lists[list].truncate(limit);
    }
    Ok(())
}
