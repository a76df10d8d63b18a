//! Compares the attention kernel for tensor cores with the one for CUDA cores, before a job relies on
//! it.

use std::sync::Arc;

use anyhow::Result;
use tpgate_numerics::{
    precision::{Numerics, Precision},
    weight::Weight,
};

use super::{Cuda, Gpu, Kind};
use crate::{
    AttentionInputs, Kernels, Operands, Tensor,
    against_plain::{self, Harness},
};

/// Head sizes, each with the position of its first query and its number of queries. They cover both
/// builds of the kernel, a prefill of two blocks, and a decode step that is split over the keys.
const SHAPES: [(usize, usize, usize); 3] = [(128, 3, 70), (256, 0, 37), (24, 300, 1)];

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum SelfTest {
    Passed,
    /// The two attention kernels disagree, but cuBLAS gets right answers from the tensor cores.
    AttentionDiffers(String),
    /// cuBLAS gets wrong answers from the tensor cores too.
    TensorCoresWrong(String),
}

struct Tester<'a> {
    k: &'a Cuda,
    inputs: Harness<'a>,
}

impl Tester<'_> {
    /// Describes the difference between two results, if it is more than rounding.
    fn difference(&self, what: &str, new: &Tensor, proven: &Tensor) -> Result<Option<String>> {
        let (k, precision): (&dyn Kernels, _) = (self.k, self.k.numerics.precision);
        let read = |x| anyhow::Ok(Vec::from_iter(k.read(x)?.into_iter().map(f64::from)));
        let error = against_plain::relative_error(&read(new)?, &read(proven)?);
        let bound = against_plain::rounding_bound(precision);
        let is_close = error <= bound;
        Ok((!is_close).then(|| {
            format!("{what} in {precision} is off by {error:.1e}, and the bound is {bound:.1e}")
        }))
    }

    fn attention(&mut self, (dim, start, tokens): (usize, usize, usize)) -> Result<Option<String>> {
        // Even one token has thousands of results, so that a few that round the other way do not
        // exceed the bound.
        let (end, kv_head_of) = (start + tokens, vec![0; 4096usize.div_ceil(dim * tokens).min(32)]);
        let (keys, values) = (self.inputs.tensor(end, dim)?, self.inputs.tensor(end, dim)?);
        let (q, k) = (self.inputs.tensor(tokens, kv_head_of.len() * dim)?, self.k);
        let mut cache = k.new_cache(1, dim, end);
        k.store(&mut cache, 0, &keys, &values)?;
        let inputs = AttentionInputs::plain(&q, &cache, start, &kv_head_of);
        let new = k.attention_on_tensor_cores(inputs)?;
        let proven = k.attention_on_cuda_cores(inputs)?;
        self.difference(&format!("attention with heads of {dim}"), &new, &proven)
    }

    fn product(&mut self) -> Result<Option<String>> {
        let size = 128;
        let weight = self.inputs.values(size * size, 1.0);
        let (x, k) = (self.inputs.tensor(size, size)?, self.k);
        let w = k.load(Weight::from_f32(size, size, k.numerics.precision, &weight))?;
        let proven = k.product_in_order(Operands { x: &x, w: &w, bias: None }, Kind::Fp32, size)?;
        self.difference("a product by cuBLAS", &k.logits(&x, &w)?, &proven)
    }
}

impl SelfTest {
    /// The GPU must have tensor cores for bf16.
    pub fn run(gpu: &Arc<Gpu>) -> Result<Self> {
        for precision in [Precision::Bf16, Precision::Fp16] {
            let k = Cuda::new(gpu.clone(), Numerics { precision, exact: false });
            let mut tester = Tester { k: &k, inputs: Harness::new(&k, 11) };
            for shape in SHAPES {
                if let Some(attention) = tester.attention(shape)? {
                    return Ok(match tester.product()? {
                        Some(product) => Self::TensorCoresWrong(format!("{attention}; {product}")),
                        None => Self::AttentionDiffers(attention),
                    });
                }
            }
        }
        Ok(Self::Passed)
    }
}
