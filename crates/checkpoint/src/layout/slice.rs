//! Parts of tensors.

const MAX_PART_ELEMENTS: usize = 1 << 16;

/// A part of a tensor: one or more ranges of rows, taken in order, and one range of columns.
#[derive(Clone, Debug, PartialEq)]
pub struct TensorSlice {
    pub rows: Vec<std::ops::Range<usize>>,
    pub cols: std::ops::Range<usize>,
}

impl TensorSlice {
    pub fn row_count(&self) -> usize {
        self.rows.iter().map(|rows| rows.len()).sum()
    }

    /// The `wanted` rows of this slice. They are counted from the start of the slice, not of the
    /// tensor.
    pub fn part(&self, wanted: std::ops::Range<usize>) -> TensorSlice {
        let (mut rows, mut before) = (Vec::new(), 0);
        for run in &self.rows {
            let place = |row: usize| run.start + row.saturating_sub(before).min(run.len());
            rows.push(place(wanted.start)..place(wanted.end));
            before += run.len();
        }
        TensorSlice { rows, cols: self.cols.clone() }
    }

    /// Splits the slice into parts small enough for a CPU core's cache. Each part comes with the
    /// index of its first row within the slice.
    pub fn slabs(&self) -> impl Iterator<Item = (usize, TensorSlice)> {
        let rows_per_part = (MAX_PART_ELEMENTS / self.cols.len().max(1)).max(16);
        (0..self.row_count())
            .step_by(rows_per_part)
            .map(move |first| (first, self.part(first..first + rows_per_part)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn listed(slice: &TensorSlice) -> Vec<usize> {
        slice.rows.iter().cloned().flatten().collect()
    }

    proptest! {
        #![proptest_config(tpgate_testing::seeded())]
        #[test]
        fn splitting_a_slice_keeps_its_rows_in_order(
            runs in prop::collection::vec((0..99usize, 0..40usize), 1..4),
            first in 0..99usize,
            count in 0..99usize,
        ) {
            let rows = runs.iter().map(|&(start, length)| start..start + length).collect();
            let slice = TensorSlice { rows, cols: 5..3000 };
            let wanted: Vec<_> = listed(&slice).into_iter().skip(first).take(count).collect();
            prop_assert_eq!(listed(&slice.part(first..first + count)), wanted);
            let mut seen = Vec::new();
            for (before, part) in slice.slabs() {
                prop_assert_eq!(before, seen.len());
                seen.extend(listed(&part));
            }
            prop_assert_eq!(seen, listed(&slice));
        }
    }
}
