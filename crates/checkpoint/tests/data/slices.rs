//! A slice of a quantised matrix is that part of the whole, wherever it begins and ends.

use std::{fs, sync::LazyLock};

use proptest::{prelude::*, sample::Index};
use tpgate_checkpoint::{Checkpoint, Source, layout::TensorSlice};
use tpgate_numerics::precision::Precision;

static ALL: LazyLock<Vec<Checkpoint>> = LazyLock::new(|| {
    let folders =
        fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/models/quantized"));
    let mut paths =
        Vec::from_iter(folders.unwrap().map(|it| it.unwrap().path().display().to_string()));
    paths.sort();
    paths
        .iter()
        .map(|it| Checkpoint::open(Source::locate(it, None).unwrap(), true).unwrap())
        .collect()
});

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, ..tpgate_testing::seeded() })]

    #[test]
    fn a_slice_may_cut_a_group_or_a_byte(checkpoint: Index, matrix: Index, edges: [Index; 4]) {
        let Checkpoint { config, layout, tensors, .. } = checkpoint.get(&ALL);
        let mut specs = layout.all(config);
        specs.retain(|it| tensors.stored_as(it.stored().0).is_none());
        let spec = matrix.get(&specs);
        let span = |first: Index, count: Index, size: usize| {
            let first = first.index(size);
            first..first + 1 + count.index(size - first)
        };
        let rows = vec![span(edges[0], edges[1], spec.shape[0])];
        let slice = TensorSlice { rows, cols: span(edges[2], edges[3], spec.width()) };
        let read = |slice| tensors.read(spec, slice, Precision::Fp32).unwrap();
        let (all, own) = (spec.whole(), read(&slice));
        let wanted = read(&all).select(&slice.rows, slice.cols.clone());
        prop_assert_eq!(own.bytes(), wanted.bytes());
    }
}
