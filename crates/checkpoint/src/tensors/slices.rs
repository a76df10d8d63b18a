//! Reads slices of weights, however they lie in their tensors.

use std::ops::Range;

use anyhow::Result;
use tpgate_numerics::{
    precision::Precision,
    quantizer::{Quantized, Scaling},
    weight::{self, Weight},
};

use super::{Entry, READ_BYTES, Tensors};
use crate::layout::{TensorSlice, TensorSpec};

/// If a slice has fewer bytes than this in each row, whole rows are read, because a system call for
/// each would cost too much.
const MIN_ROW_READ_BYTES: usize = 128;

impl Entry {
    /// The bytes of the whole tensor in its file, or those of one expert's part.
    pub(super) fn part(&self, expert: Option<usize>) -> Range<usize> {
        let length = self.bytes.len() / expert.map_or(1, |_| self.shape[0]);
        let start = self.bytes.start + expert.unwrap_or(0) * length;
        start..start + length
    }
}

impl Tensors {
    /// Reads the same `bytes` of each of some rows, which begin `stride` apart from `start` on.
    fn copy_rows(
        &self,
        entry: &Entry,
        [start, stride]: [usize; 2],
        rows: &[Range<usize>],
        bytes: Range<usize>,
        mut out: &mut [u8],
    ) -> Result<()> {
        let kept = bytes.len();
        let reads_whole_rows = kept == stride || kept < MIN_ROW_READ_BYTES;
        let rows_per_read = if reads_whole_rows { (READ_BYTES / stride).max(1) } else { 1 };
        let mut buffer = Vec::new();
        for rows in rows {
            for first in rows.clone().step_by(rows_per_read) {
                let count = rows_per_read.min(rows.end - first);
                let to;
                (to, out) = out.split_at_mut(count * kept);
                let offset = start + first * stride + bytes.start;
                if kept == stride || count == 1 {
                    self.read_at(entry, offset, to)?;
                    continue;
                }
                buffer.resize((count - 1) * stride + kept, 0);
                self.read_at(entry, offset, &mut buffer)?;
                for (to, from) in to.chunks_exact_mut(kept).zip(buffer.chunks(stride)) {
                    to.copy_from_slice(&from[..kept]);
                }
            }
        }
        Ok(())
    }

    /// One expert's part of a tensor, with its stored columns as rows.
    fn transposed(&self, entry: &Entry, expert: Option<usize>) -> Result<Vec<u8>> {
        let (part, size) = (entry.part(expert), entry.dtype.bitsize() / 8);
        let (mut stored, mut rows) = (vec![0; part.len()], vec![0; part.len()]);
        self.unless_changed(entry, self.read_at(entry, part.start, &mut stored))?;
        for (row, elements) in rows.chunks_exact_mut(entry.shape[1] * size).enumerate() {
            let columns = stored.chunks_exact(entry.shape[2] * size);
            for (element, column) in elements.chunks_exact_mut(size).zip(columns) {
                element.copy_from_slice(&column[row * size..][..size]);
            }
        }
        Ok(rows)
    }

    /// Fills `out` with the same `bytes` of some rows of the tensor that holds `spec`.
    pub(super) fn copy(
        &self,
        entry: &Entry,
        spec: &TensorSpec,
        rows: &[Range<usize>],
        bytes: Range<usize>,
        out: &mut [u8],
    ) -> Result<()> {
        let (expert, is_transposed) = spec.place();
        let part = entry.part(expert);
        let stride =
            part.len() / entry.shape[usize::from(expert.is_some()) + usize::from(is_transposed)];
        let is_interleaved = spec.fused.as_ref().is_some_and(|it| it.step > 1) && !rows.is_empty();
        let (all, first) = if is_transposed {
            (self.last_transposed.get(spec, || self.transposed(entry, expert))?, 0)
        } else if is_interleaved {
            // One read of the rows between them too costs less than a read for each row.
            let (first, end) = rows
                .iter()
                .fold((usize::MAX, 0), |all, it| (all.0.min(it.start), all.1.max(it.end)));
            let mut all = vec![0; (end - first) * stride];
            self.unless_changed(entry, self.read_at(entry, part.start + first * stride, &mut all))?;
            (all.into(), first)
        } else {
            let copied = self.copy_rows(entry, [part.start, stride], rows, bytes, out);
            return self.unless_changed(entry, copied);
        };
        for (to, row) in
            out.chunks_exact_mut(bytes.len().max(1)).zip(rows.iter().cloned().flatten())
        {
            to.copy_from_slice(&all[(row - first) * stride..][bytes.clone()]);
        }
        Ok(())
    }

    /// A slice of a quantised matrix, after an engine has given it other scales.
    fn requantized(
        &self,
        spec: &TensorSpec,
        slice: &TensorSlice,
        scaling: Scaling,
        precision: Precision,
    ) -> Result<Weight> {
        let stored = self.dequantize(spec, slice, Precision::Fp32)?;
        let mut values = weight::widen(stored.precision, stored.bytes());
        // vLLM unpacks a matrix that has one scale to fp16.
        if let Scaling::Static(..) = scaling {
            Precision::Fp16.round_all(&mut values);
        }
        scaling.round_all(&mut values, stored.cols);
        Ok(Weight::from_f32(stored.rows, stored.cols, precision, &values))
    }

    /// Reads a slice of a tensor that has been validated. Matrices are rounded to `precision`. A
    /// 16-bit matrix stays 16-bit when `precision` is fp32, because widening it would not change
    /// its values.
    pub fn read(
        &self,
        spec: &TensorSpec,
        slice: &TensorSlice,
        precision: Precision,
    ) -> Result<Weight> {
        if let Some(weight) = self.read_held(spec, slice, precision) {
            return Ok(weight);
        }
        let slice = &spec.stored_slice(slice);
        let Some(stored) = self.stored_as(spec.stored().0) else {
            return match spec.quantizer(Quantized::Weights) {
                Some(again) => self.requantized(spec, slice, again.scaling, precision),
                None => self.dequantize(spec, slice, precision),
            };
        };
        let entry = self.entry(spec.stored().0)?;
        let mut weight = Weight::zeros(slice.row_count(), slice.cols.len(), stored);
        let bytes = slice.cols.start * stored.bytes()..slice.cols.end * stored.bytes();
        self.copy(entry, spec, &slice.rows, bytes, weight.bytes_mut())?;
        if stored == precision || precision == Precision::Fp32 || !spec.is_matrix() {
            return Ok(weight);
        }
        let mut converted = Weight::zeros(weight.rows, weight.cols, precision);
        for (index, bytes) in weight.bytes().chunks(READ_BYTES / 4).enumerate() {
            converted.set(index * READ_BYTES / 4 / stored.bytes(), &weight::widen(stored, bytes));
        }
        Ok(converted)
    }
}
