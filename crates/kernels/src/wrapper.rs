//! The trait for a type that wraps a back end and changes only a few of its kernels.

use std::{borrow::Cow, ops::Range};

use anyhow::Result;

use crate::{
    Activation, AttentionInputs, DeltaRuleInputs, Experts, Kernels, KvCache, LazyWeight, Matrix,
    Numerics, Operands, Quantizer, Route, Sampling, SketchKey, Summary, Tensor, TokenId, Values,
    Weight,
};

macro_rules! wrapper {
    ($(fn $name:ident$(<$life:lifetime>)?($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        /// A wrapper is a back end too. The methods that it leaves out are those of `inner`, with
        /// which it shares its tensors, weights and caches.
        pub trait Wrapper: Send + Sync + Sized {
            fn inner(&self) -> &dyn Kernels;
            /// The experts run on the wrapper's own kernels, and not on those of `inner`.
            fn fused_experts(&self, x: &Tensor, routes: &[Route], all: &Experts) -> Result<Tensor> {
                crate::experts::run(self, x, routes, all)
            }
            $(fn $name$(<$life>)?(&self, $($argument: $type),*) -> $result {
                self.inner().$name($($argument),*)
            })*
        }

        impl<T: Wrapper> Kernels for T {
            fn fused_experts(&self, x: &Tensor, routes: &[Route], all: &Experts) -> Result<Tensor> {
                Wrapper::fused_experts(self, x, routes, all)
            }
            $(fn $name$(<$life>)?(&self, $($argument: $type),*) -> $result {
                Wrapper::$name(self, $($argument),*)
            })*
        }
    };
}

wrapper! {
    fn numerics() -> Numerics;
    fn check_budget() -> usize;
    fn upload(rows: usize, cols: usize, values: Values) -> Result<Tensor>;
    fn download<'a>(x: &'a Tensor) -> Result<Cow<'a, Values>>;
    fn view(x: &Tensor, rows: Range<usize>, first: isize, width: usize) -> Result<Tensor>;
    fn stack(parts: &[Tensor]) -> Result<Tensor>;
    fn gather_rows(x: &Tensor, rows: &[usize]) -> Result<Tensor>;
    fn gather_cols(x: &Tensor, cols: &[Option<usize>]) -> Result<Tensor>;
    fn index_add(total: &mut Tensor, rows: &[usize], x: &Tensor) -> Result<()>;
    fn load(weight: Weight) -> Result<Matrix>;
    fn load_lazily(weight: LazyWeight) -> Result<Matrix>;
    fn row_digests(matrix: &Matrix) -> Result<Vec<u32>>;
    fn rows(matrix: &Matrix, rows: &[Option<usize>]) -> Result<Tensor>;
    fn linear(x: &Tensor, w: &Matrix, bias: Option<&Tensor>) -> Result<Tensor>;
    fn logits(x: &Tensor, w: &Matrix) -> Result<Tensor>;
    fn partial(of: Operands, block: usize) -> Result<Tensor>;
    fn product_near(of: Operands, known: [&Tensor; 2]) -> Result<Tensor>;
    fn router_logits(x: &Tensor, w: &Matrix) -> Result<Tensor>;
    fn scale_rows(x: &Tensor, factors: &[f32]) -> Result<Tensor>;
    fn add(x: &Tensor, sum: &Tensor) -> Result<Tensor>;
    fn rms_norm(x: &Tensor, weight: &Tensor, offset: f32, eps: f32) -> Result<Tensor>;
    fn gate(x: &Tensor, gate: &Tensor, activation: Activation) -> Result<Tensor>;
    fn rope(x: &Tensor, cos_sin: &Tensor, head_dim: usize) -> Result<Tensor>;
    fn new_cache(heads: usize, head_dim: usize, capacity: usize) -> KvCache;
    fn store(cache: &mut KvCache, start: usize, k: &Tensor, v: &Tensor) -> Result<()>;
    fn read_cache(cache: &KvCache, rows: usize) -> Result<[Tensor; 2]>;
    fn attend(inputs: AttentionInputs) -> Result<Tensor>;
    fn convolve(x: &Tensor, taps: &Tensor) -> Result<Tensor>;
    fn delta(inputs: &DeltaRuleInputs, state: &Tensor) -> Result<(Tensor, Tensor)>;
    fn summarize(x: &Tensor, key: SketchKey) -> Result<Vec<Summary>>;
    fn summarize_all(tensors: &[(&Tensor, SketchKey)]) -> Result<Vec<Summary>>;
    fn perturb(x: &Tensor, key: u32) -> Result<Tensor>;
    fn quantize(x: &Tensor, quantizer: Quantizer) -> Result<Tensor>;
    fn sample(logits: &Tensor, sampling: Option<&Sampling>, draw: f32) -> Result<TokenId>;
}
