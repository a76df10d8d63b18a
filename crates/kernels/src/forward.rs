//! Macros for types that wrap a back end and change only a few of its kernels.

/// Implements the listed methods of [`Kernels`](crate::Kernels) by calling the same methods on
/// `self.inner()`.
#[macro_export]
macro_rules! forward_to_inner {
    ($(fn $name:ident$(<$life:lifetime>)?($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        $(fn $name$(<$life>)?(&self, $($argument: $type),*) -> $result {
            self.inner().$name($($argument),*)
        })*
    };
}

/// Forwards the methods that move, describe or measure data, which no wrapper changes. The types that
/// they name must be in scope.
#[macro_export]
macro_rules! forward_data_handling_to_inner {
    () => {
        $crate::forward_to_inner! {
            fn numerics() -> Numerics;
            fn check_budget() -> usize;
            fn upload(rows: usize, cols: usize, values: Values) -> Result<Tensor>;
            fn download<'a>(x: &'a Tensor) -> Result<Cow<'a, Values>>;
            fn view(x: &Tensor, rows: Range<usize>, first: isize, width: usize) -> Result<Tensor>;
            fn stack(parts: &[Tensor]) -> Result<Tensor>;
            fn gather_rows(x: &Tensor, rows: &[usize]) -> Result<Tensor>;
            fn load(weight: Weight) -> Result<Matrix>;
            fn row_digests(matrix: &Matrix) -> Result<Vec<u32>>;
            fn read_cache(cache: &KvCache, rows: usize) -> Result<[Tensor; 2]>;
            fn summarize(x: &Tensor, key: SketchKey) -> Result<Vec<Summary>>;
            fn perturb(x: &Tensor, key: u32) -> Result<Tensor>;
        }
    };
}
