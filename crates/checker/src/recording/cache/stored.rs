//! Reads the rows of the engine's KV cache from the recording.

use std::ops::Range;

use anyhow::Result;
use tpgate_base::ids::Site;
use tpgate_evidence::tap::{TapJournal, TensorName};
use tpgate_kernels::Tensor;
use tpgate_numerics::quantizer::{Quantized, Scaling};

use crate::recording::{Auditor, pass::Missing};

pub const NAMES: [TensorName; 2] = [TensorName::Keys, TensorName::Values];

/// The columns of all keys or values, with heads of `dim`, that each rank has. They are those that
/// its query heads read.
pub fn columns(auditor: &Auditor, site: Site, dim: usize) -> Vec<Range<usize>> {
    let config = &auditor.checkpoint.config;
    let (heads, shared, output) =
        (config.num_attention_heads, config.cache_shape().heads, config.head_dim);
    let queries = TapJournal::columns(auditor.stages.at(site), site, Some(heads * output));
    let queries = queries.unwrap_or_else(|| vec![0..heads * output; auditor.stages.width()]);
    let read_by = |own: Range<usize>| {
        own.start / output * shared / heads * dim..(own.end / output * shared).div_ceil(heads) * dim
    };
    queries.into_iter().map(read_by).collect()
}

/// Puts each of `part`'s rows at some columns of `rows`.
pub fn place(rows: &mut [f32], width: usize, columns: &Range<usize>, part: &[f32]) {
    for (row, own) in rows.chunks_exact_mut(width).zip(part.chunks_exact(columns.len())) {
        row[columns.clone()].copy_from_slice(own);
    }
}

/// A rank's keys or values, with the tokens that the others of its context group store. The keys
/// of latent attention are put into the order that the reference has.
pub fn read(
    auditor: &Auditor,
    rank: usize,
    (site, name): (Site, TensorName),
    rows: &[usize],
    width: usize,
) -> Result<Vec<f32>> {
    let why = || Missing(format!("a rank has no `{name}` of {width} columns at {site}"));
    let (ranks, mut all) = (auditor.stages.at(site), vec![0.0; rows.len() * width]);
    let group = ranks[0].cache.map_or(1, |it| it.context_ranks.max(1));
    // A cache in FP8 is recorded as it is stored, without its scale.
    let of = if name == TensorName::Keys { Quantized::Keys } else { Quantized::Values };
    let specs = auditor.checkpoint.quantization_error().map(|_| auditor.reference().specs(site));
    let quantizer = specs.iter().flatten().find_map(|it| it.quantizer(of));
    let scale = if let Some(Scaling::Static(_, scale)) = quantizer.map(|it| it.scaling) {
        scale
    } else {
        1.0
    };
    for journal in ranks.iter().skip(rank - rank % group).take(group) {
        let own = journal.whole_rows(site, name, rows, width)?.ok_or_else(why)?;
        all.iter_mut().zip(own).for_each(|(sum, it)| *sum += scale * it);
    }
    if let Some(latent) = auditor.checkpoint.config.latent.filter(|_| name == TensorName::Keys) {
        let order = latent.rotated_order();
        all = all.chunks_exact(width).flat_map(|row| order.iter().map(|at| row[*at])).collect();
    }
    Ok(all)
}

/// The engine's keys and values of all heads.
pub fn cached(auditor: &Auditor, site: Site, rows: &[usize]) -> Result<[Tensor; 2]> {
    let shape = auditor.checkpoint.config.cache_shape();
    let joined = |at: usize| {
        let width = shape.widths()[at];
        let mut all = vec![0.0; rows.len() * width];
        for (rank, own) in columns(auditor, site, shape.dims[at]).iter().enumerate().rev() {
            place(&mut all, width, own, &read(auditor, rank, (site, NAMES[at]), rows, own.len())?);
        }
        auditor.k.tensor(rows.len(), width, all)
    };
    Ok([joined(0)?, joined(1)?])
}
