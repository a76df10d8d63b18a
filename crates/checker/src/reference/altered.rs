//! A back end whose window, sinks, cache or scales are not what the model should have.

use anyhow::Result;
use tpgate_evidence::cause::Setting;
use tpgate_kernels::{AttentionInputs, Kernels, KvCache, Softmax, Tensor, Wrapper};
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
        let softmax = match self.1 {
            Setting::Window(tokens) => Softmax { window: Some(tokens), ..inputs.softmax },
            Setting::NoWindow => Softmax { window: None, ..inputs.softmax },
            Setting::NoSinks => Softmax { sinks: None, ..inputs.softmax },
            _ => inputs.softmax,
        };
        self.0.attend(AttentionInputs { softmax, ..inputs })
    }
}
