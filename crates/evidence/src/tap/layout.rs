//! Which tensors a step has, and where each lies in the step's bytes.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use tpgate_base::ids::Site;
use tpgate_numerics::{SKETCH, precision::Precision};

use crate::trace::site_of_module;

/// A stored sketch has the lanes of a trace, the norm, and then the keyed lanes.
pub const SKETCH_FLOATS: usize = 2 * SKETCH + 1;
pub const MAX_WIDTH: usize = 1 << 22;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum TensorName {
    /// The input of the site's norm.
    Residual,
    /// The norm's output, which the block or the LM head is given.
    Input,
    /// The input of the closing projection of attention or DeltaNet.
    Heads,
    Partial,
    /// The sum of all ranks' partials.
    Result,
    /// What a block returned, if the tap saw no all-reduce. It may be a partial or a result.
    Output,
    /// The input of the norm that follows a block, in a model that has those.
    PostNormInput,
    Pieces,
    /// What a pipeline stage sends after its last site, or receives before its first.
    HandedOver,
    /// The rows of the rank's KV cache.
    Keys,
    Values,
    TopIds,
    TopLogits,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Dtype {
    Fp32,
    Fp16,
    Bf16,
    I32,
    Sketch,
}

impl Dtype {
    /// The type whose bits a stored value has, or is carried in.
    pub fn precision(self) -> Precision {
        match self {
            Self::Fp16 => Precision::Fp16,
            Self::Bf16 => Precision::Bf16,
            Self::Fp32 | Self::I32 | Self::Sketch => Precision::Fp32,
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    module: String,
    tensor: TensorName,
    dtype: Dtype,
    width: usize,
    of: Option<Precision>,
    #[serde(default)]
    edges: Vec<usize>,
}

impl Entry {
    pub fn of(site: Site, tensor: TensorName, slot: &Slot) -> Self {
        let Slot { dtype, width, of, edges, .. } = slot.clone();
        Self { module: site.module("model."), tensor, dtype, width, of: Some(of), edges }
    }
}

/// A number of bytes that grows with a step's rows, and with its rows of logits.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Bytes {
    per_row: u64,
    per_logit_row: u64,
}

impl Bytes {
    pub fn of(self, rows: usize, logit_rows: usize) -> u64 {
        let of_logits = self.per_logit_row.saturating_mul(logit_rows as u64);
        self.per_row.saturating_mul(rows as u64).saturating_add(of_logits)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Slot {
    pub dtype: Dtype,
    /// The tensor's number of columns, even if only its sketch is stored.
    pub width: usize,
    /// The type that the engine had it in, as far as that is known.
    pub of: Precision,
    /// For `Pieces`, the boundaries of its ranges of columns.
    pub edges: Vec<usize>,
    /// Whether it has a row only for each token that has logits.
    pub is_logits: bool,
    pub before: Bytes,
}

impl Slot {
    pub fn row_bytes(&self) -> usize {
        let values = if self.dtype == Dtype::Sketch { SKETCH_FLOATS } else { self.width };
        values * self.dtype.precision().bytes()
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Layout {
    /// The flag in the key is whether the slot holds sketches.
    pub slots: BTreeMap<(Site, TensorName, bool), Slot>,
    pub size: Bytes,
}

impl Layout {
    pub fn new(entries: Vec<Entry>) -> Result<Self> {
        let mut layout = Self::default();
        for Entry { module, tensor, dtype, width, of, edges } in entries {
            let site = site_of_module(&module)?;
            ensure!(
                (1..=MAX_WIDTH).contains(&width),
                "the `width` of `{tensor}` at {site} must be from 1 to {MAX_WIDTH}"
            );
            ensure!(
                tensor != TensorName::Pieces || (edges.len() == width + 1 && edges.is_sorted()),
                "`pieces` at {site} needs ascending `edges`, one more than its `width`"
            );
            ensure!(
                (dtype == Dtype::I32) == (tensor == TensorName::TopIds),
                "`top_ids`, and no other tensor, must have the `dtype` i32"
            );
            let is_logits =
                site == Site::LOGITS && !matches!(tensor, TensorName::Residual | TensorName::Input);
            let of = of.unwrap_or(dtype.precision());
            let slot = Slot { dtype, width, of, edges, is_logits, before: layout.size };
            let size = &mut layout.size;
            *if is_logits { &mut size.per_logit_row } else { &mut size.per_row } +=
                slot.row_bytes() as u64;
            let earlier = layout.slots.insert((site, tensor, dtype == Dtype::Sketch), slot);
            ensure!(earlier.is_none(), "`layout` lists `{tensor}` at {site} twice");
        }
        Ok(layout)
    }
}
