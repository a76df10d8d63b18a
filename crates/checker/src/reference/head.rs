//! The reference for the final norm and the LM head.

use std::{collections::BTreeMap, ops::Range};

use anyhow::{Context, Result};
use tpgate_base::ids::Site;
use tpgate_checkpoint::layout::{Role, TensorSpec};
use tpgate_kernels::{Matrix, Tensor};
use tpgate_model::RmsNorm;

use super::{Loading, Reference};

/// How many rows of the LM head are loaded at a time.
const SLAB_ROWS: usize = 2048;

pub struct HeadReference {
    pub norm: RmsNorm,
    /// An embedding model has none.
    pub spec: Option<TensorSpec>,
    /// The slabs that stay loaded, by their first rows.
    resident: BTreeMap<usize, Matrix>,
}

fn slabs(vocab: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
    vocab.clone().step_by(SLAB_ROWS).map(|first| first..vocab.end.min(first + SLAB_ROWS))
}

impl HeadReference {
    pub fn whole(reference: &Reference) -> Result<Self> {
        Self::load(reference, std::slice::from_ref(&(0..reference.checkpoint.config.vocab_size)))
    }

    /// The rows of the `resident` ranges of the vocabulary are read now, and kept.
    pub fn load(reference: &Reference, resident: &[Range<usize>]) -> Result<Self> {
        let (k, specs, all) =
            (reference.kernels, reference.specs(Site::LOGITS), 0..reference.parallelism.world);
        let spec = reference.out(Site::LOGITS);
        let loaded = reference.load_all_but_out(Site::LOGITS, &all, Loading::Resident)?;
        let norm = loaded.at_site(k, &reference.checkpoint.config, specs).norm(Role::Norm)?;
        let mut head = Self { norm, spec, resident: BTreeMap::new() };
        let resident = if head.spec.is_some() { resident } else { &[] };
        for rows in resident.iter().flat_map(slabs) {
            head.resident.insert(rows.start, head.slab(reference, rows, Loading::Resident)?);
        }
        Ok(head)
    }

    fn slab(&self, reference: &Reference, rows: Range<usize>, loading: Loading) -> Result<Matrix> {
        let spec = self.spec.as_ref().context("the model has no head")?;
        if let Some(loaded) = self.resident.get(&rows.start) {
            return Ok(loaded.clone());
        }
        reference.matrix(spec, spec.row_slice(rows), loading)
    }

    /// Returns the logits of a range of the vocabulary, for each row of the norm's output.
    pub fn logits(
        &self,
        reference: &Reference,
        vocab: &Range<usize>,
        x: &Tensor,
    ) -> Result<Vec<f32>> {
        let (k, mut rows) = (reference.kernels, vec![0.0; x.rows * vocab.len()]);
        for slab in slabs(vocab) {
            let weight = self.slab(reference, slab.clone(), Loading::Lazy)?;
            let logits = k.take(k.logits(x, &weight)?)?;
            let parts = logits.chunks_exact(slab.len());
            for (row, part) in rows.chunks_exact_mut(vocab.len()).zip(parts) {
                row[slab.start - vocab.start..][..part.len()].copy_from_slice(part);
            }
        }
        Ok(rows)
    }
}
