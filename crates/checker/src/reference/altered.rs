//! A back end that has a window, a coarse cache or a wrong scale that the model should not have.

use anyhow::Result;
use tpgate_evidence::cause::Setting;
use tpgate_kernels::{AttentionInputs, Kernels, KvCache, Tensor, Wrapper};
use tpgate_numerics::quantizer::Quantizer;

/// With any other setting, it computes as the back end that it wraps does.
pub struct Altered<'a>(pub &'a dyn Kernels, pub Setting);

impl Wrapper for Altered<'_> {
    fn inner(&self) -> &dyn Kernels {
        self.0
    }

    fn quantize(&self, x: &Tensor, quantizer: Quantizer) -> Result<Tensor> {
        let quantized = self.0.quantize(x, quantizer)?;
        match self.1 {
            Setting::Scale(of, times) if of == quantizer.of => self.0.scale(&quantized, times),
            _ => Ok(quantized),
        }
    }

    fn store(&self, cache: &mut KvCache, start: usize, k: &Tensor, v: &Tensor) -> Result<()> {
        let Setting::Cache(coarse) = self.1 else { return self.0.store(cache, start, k, v) };
        let rounded = |x: &Tensor| {
            let mut values = self.0.read(x)?;
            coarse.round_all(&mut values, x.cols);
            self.0.tensor(x.rows, x.cols, values)
        };
        self.0.store(cache, start, &rounded(k)?, &rounded(v)?)
    }

    fn attend(&self, inputs: AttentionInputs) -> Result<Tensor> {
        let (k, AttentionInputs { q, cache, start, .. }) = (self.0, inputs);
        let Setting::Window(window) = self.1 else { return k.attend(inputs) };
        let [keys, values] = k.read_cache(cache, start + q.rows)?;
        let of_row = |row: usize| {
            let seen = (start + row + 1).saturating_sub(window)..start + row + 1;
            let mut own = k.new_cache(cache.heads, cache.head_dim, window);
            k.store(&mut own, 0, &k.take_rows(&keys, seen.clone())?, &k.take_rows(&values, seen)?)?;
            let q = &k.take_rows(q, row..row + 1)?;
            k.attend(AttentionInputs { q, cache: &own, start: own.rows() - 1, ..inputs })
        };
        k.stack(&(0..q.rows).map(of_row).collect::<Result<Vec<_>>>()?)
    }
}
