//! Reads rows from a rank's file of tensors. The file is read by position, so memory does not grow
//! with it.

use std::{
    borrow::Cow,
    fs::{File, TryLockError},
    os::unix::fs::FileExt,
    path::Path,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use tpgate_base::ids::{Op, Site};
use tpgate_numerics::{
    SKETCH, SketchKey, Summary, Values,
    precision::Precision,
    projection::{Lanes, Projection, Sketch},
    weight::widen,
};
use xxhash_rust::xxh3::Xxh3Default;

use super::{
    Step, TapJournal, TensorName,
    layout::{Dtype, SKETCH_FLOATS, Slot},
};
use crate::trace::{Floats, Row};

const READ_BYTES: u64 = 1 << 18;

/// The part of a request for rows that one read can answer.
struct Run<'a> {
    count: usize,
    /// Where those rows are among their step's bytes, if it has them.
    stored: Option<(&'a Slot, &'a Step, u64)>,
}

/// Opens a file of tensors. While it is open, a tap that is still running drops no request, and so
/// overwrites none of the bytes that its journal points to.
pub fn open_locked(path: &Path) -> Result<File> {
    let file = File::open(path).context("cannot read it; copy it along with its journal")?;
    // A tap holds the lock only for a moment, unless its process has been stopped.
    for _ in 0..500 {
        match file.try_lock_shared() {
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(10)),
            _ => break,
        }
    }
    Ok(file)
}

impl Step {
    /// Fills `buffer` with the step's bytes from `start` on.
    fn read(&self, file: &File, mut start: u64, mut buffer: &mut [u8]) -> std::io::Result<()> {
        let whole = self.offset.map(|offset| (offset, u64::MAX));
        for &(offset, length) in whole.iter().chain(&self.extents) {
            let count = length.saturating_sub(start).min(buffer.len() as u64) as usize;
            let (own, rest) = buffer.split_at_mut(count);
            file.read_exact_at(own, offset.saturating_add(start))?;
            (start, buffer) = (start.saturating_sub(length), rest);
            if buffer.is_empty() {
                break;
            }
        }
        if buffer.is_empty() { Ok(()) } else { Err(std::io::ErrorKind::UnexpectedEof.into()) }
    }
}

impl TapJournal {
    /// Takes the rank's tensors, and verifies them against the digests of the steps.
    pub(crate) fn verify_tensors(&mut self, file: File) -> Result<()> {
        let mut buffer = vec![0; READ_BYTES as usize];
        for (number, step) in self.steps.iter().enumerate() {
            let length = self.layouts[step.layout].size.of(step.rows, step.logits.len());
            let mut hasher = Xxh3Default::new();
            for start in (0..length).step_by(READ_BYTES as usize) {
                let buffer = &mut buffer[..READ_BYTES.min(length - start) as usize];
                let read = step.read(&file, start, buffer);
                read.with_context(|| format!("it ends inside step {number}, so it was cut short"))?;
                hasher.update(buffer);
            }
            ensure!(
                hasher.digest() == step.digest.0,
                "step {number} does not match its digest, so the file was changed or is from \
                 another run"
            );
        }
        self.file = Some(Arc::new(file));
        Ok(())
    }

    /// Where a step of this layout has a tensor. A sketch is preferred if `sketch` is set.
    fn slot(&self, layout: usize, (site, name): (Site, TensorName), sketch: bool) -> Option<&Slot> {
        let slots = &self.layouts[layout].slots;
        let at =
            |site| slots.get(&(site, name, sketch)).or_else(|| slots.get(&(site, name, false)));
        // A tap may not have known that an `mlp` has experts.
        at(site).or_else(|| (site.op == Op::Moe).then(|| at(Site { op: Op::Mlp, ..site }))?)
    }

    /// Finds the leading rows that lie side by side. `slot_in` gives the tensor's slot in a layout.
    fn run<'a>(
        &'a self,
        slot_in: impl FnOnce(usize) -> Option<&'a Slot>,
        rows: &[usize],
    ) -> Run<'a> {
        let Some(step) = self.step_with(rows[0]) else { return Run { count: 1, stored: None } };
        let (slot, first) = (slot_in(step.layout), rows[0] - step.first_row);
        let (count, index) = if slot.is_some_and(|slot| slot.is_logits) {
            (1, step.logit_index(first))
        } else {
            let following = rows.iter().zip(rows[0]..step.first_row + step.rows);
            (following.take_while(|(row, next)| *row == next).count(), Some(first))
        };
        let stored = slot.zip(index).map(|(slot, index)| {
            let start = slot.before.of(step.rows, step.logits.len());
            (slot, step, start + (index * slot.row_bytes()) as u64)
        });
        Run { count, stored }
    }

    /// Passes on each run of neighbouring rows: how many it has, and their bytes if they are stored.
    pub(super) fn for_each_run(
        &self,
        tensor: (Site, TensorName),
        sketch: bool,
        mut rows: &[usize],
        mut each: impl FnMut(usize, Option<(&Slot, &[u8])>),
    ) -> Result<()> {
        let (mut words, mut slots) = (Vec::<u32>::new(), Vec::<(usize, Option<&Slot>)>::new());
        let mut slot_in = |layout| {
            if let Some(known) = slots.iter().find(|it| it.0 == layout) {
                return known.1;
            }
            slots.push((layout, self.slot(layout, tensor, sketch)));
            slots[slots.len() - 1].1
        };
        while !rows.is_empty() {
            let Run { count, stored } = self.run(&mut slot_in, rows);
            rows = &rows[count..];
            let Some(((slot, step, start), file)) = stored.zip(self.file.as_ref()) else {
                each(count, None);
                continue;
            };
            let size = count * slot.row_bytes();
            words.resize(size.div_ceil(4), 0);
            let bytes = &mut bytemuck::cast_slice_mut(&mut words)[..size];
            step.read(file, start, bytes).context("a rank's tensors changed while in use")?;
            each(count, Some((slot, bytes)));
        }
        Ok(())
    }

    /// Passes each row's stored values to `each`, or `None` if the row has none.
    pub(super) fn for_each_row(
        &self,
        tensor: (Site, TensorName),
        sketch: bool,
        rows: &[usize],
        mut each: impl FnMut(Option<(&Slot, &[f32])>),
    ) -> Result<()> {
        self.for_each_run(tensor, sketch, rows, |count, stored| {
            let Some((slot, bytes)) = stored else { return (0..count).for_each(|_| each(None)) };
            let values = match slot.dtype.precision() {
                Precision::Fp32 => Cow::Borrowed(bytemuck::cast_slice(bytes)),
                stored => widen(stored, bytes).into(),
            };
            values.chunks_exact(values.len() / count).for_each(|row| each(Some((slot, row))));
        })
    }

    /// The number of columns that a tensor has in this row, if it was recorded in any form.
    pub fn width(&self, site: Site, name: TensorName, row: usize) -> Option<usize> {
        Some(self.run(|it| self.slot(it, (site, name), true), &[row]).stored?.0.width)
    }

    /// Whole rows, one after the other, or `None` unless all are stored with `width` columns.
    pub fn whole_rows(
        &self,
        site: Site,
        name: TensorName,
        rows: &[usize],
        width: usize,
    ) -> Result<Option<Vec<f32>>> {
        let mut all = Vec::with_capacity(rows.len() * width);
        self.for_each_row((site, name), false, rows, |row| {
            all.extend(row.filter(|(slot, _)| slot.width == width).map_or(&[][..], |row| row.1));
        })?;
        Ok((all.len() == rows.len() * width).then_some(all))
    }

    /// The keyed sketch of each row that has one.
    pub fn sketches(
        &self,
        site: Site,
        name: TensorName,
        rows: &[usize],
    ) -> Result<Vec<Option<Sketch>>> {
        let sketch = |(slot, values): (&Slot, &[f32])| match slot.dtype {
            Dtype::Sketch => {
                let lanes = std::array::from_fn(|lane| values[SKETCH_FLOATS - SKETCH + lane]);
                Sketch { lanes: Lanes(lanes), norm: values[SKETCH] }
            }
            _ => self.projection().sketch(values),
        };
        let mut all = Vec::with_capacity(rows.len());
        self.for_each_row((site, name), true, rows, |row| all.push(row.map(sketch)))?;
        Ok(all)
    }

    fn projection(&self) -> &Projection {
        let slots = self.layouts.iter().flat_map(|layout| layout.slots.values());
        let widths = slots.filter(|slot| slot.dtype != Dtype::Sketch).map(|slot| slot.width);
        self.projection.get_or_init(|| Projection::new(self.key, widths.max().unwrap_or(0)))
    }

    /// Each row's sketch as a trace has it.
    pub(super) fn trace_rows(
        &self,
        site: Site,
        name: TensorName,
        rows: &[usize],
    ) -> Result<Vec<Option<Row>>> {
        let row = |values: &[f32]| Row(std::array::from_fn(|at| values[at]));
        let sketch = |(slot, values): (&Slot, &[f32])| match slot.dtype {
            Dtype::Sketch => row(values),
            _ => {
                let values = Values::Real(values.to_vec());
                row(&Floats::of(&Summary::of_rows(&values, slot.width, SketchKey::Fixed)).0)
            }
        };
        let mut all = Vec::with_capacity(rows.len());
        self.for_each_row((site, name), true, rows, |row| all.push(row.map(sketch)))?;
        Ok(all)
    }
}
