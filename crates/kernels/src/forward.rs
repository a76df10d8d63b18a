//! A macro for types that wrap a back end and change only a few of its kernels.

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
