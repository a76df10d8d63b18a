//! Finds the stored tensors that make up a weight, and checks their types and shapes.

use anyhow::{Result, bail, ensure};
use safetensors::Dtype;
use tpgate_base::refusal::RefusalKind;

use super::{Tensors, float_type};
use crate::{
    layout::TensorSpec,
    quantization::{Granularity, PackedFormat, Packing, Quantization},
};

/// The endings of the tensors with which an engine quantises activations or its KV cache.
const ACTIVATION_SCALES: [&str; 9] = [
    "input_scale",
    "input_zero_point",
    "output_scale",
    "activation_scale",
    "q_scale",
    "k_scale",
    "v_scale",
    "kv_scale",
    "prob_scale",
];

pub(super) enum Encoding {
    Float,
    /// The name of the scales, and how many rows and columns share one.
    Fp8(String, [usize; 2]),
    /// The path of the module whose `qweight`, `qzeros`, `scales` and `g_idx` hold the matrix.
    Packed(String, Packing),
}

impl Granularity {
    /// The rows and columns that share a scale, and the shapes that the scales may be stored in.
    fn shapes(self, [rows, cols]: [usize; 2]) -> ([usize; 2], Vec<Vec<usize>>) {
        match self {
            Self::Tensor => ([rows, cols], vec![vec![1], vec![], vec![1, 1]]),
            Self::Channel => ([1, cols], vec![vec![rows, 1], vec![rows]]),
            Self::Block(size) => (size, vec![vec![rows.div_ceil(size[0]), cols.div_ceil(size[1])]]),
        }
    }
}

impl Tensors {
    /// Whether any tensor is stored in a quantised form.
    pub(crate) fn has_quantized(&self) -> bool {
        self.entries
            .iter()
            .any(|(name, it)| it.dtype == Dtype::F8_E4M3 || name.ends_with(".qweight"))
    }

    /// Checks a weight against the headers, and returns the names of the tensors that hold it.
    pub fn validate(&self, spec: &TensorSpec) -> Result<Vec<String>> {
        let name = spec.stored().0.to_owned();
        Ok(match self.encoding(spec)? {
            Encoding::Float => vec![name],
            Encoding::Fp8(scales, _) => vec![name, scales],
            Encoding::Packed(module, _) => {
                let parts =
                    ["qweight", "qzeros", "scales", "g_idx"].map(|it| format!("{module}.{it}"));
                parts.into_iter().filter(|part| self.has(part)).collect()
            }
        })
    }

    /// Whether a quantisation tool left this tensor, and it has no effect on the weights.
    pub(crate) fn is_left_by_quantization(&self, name: &str) -> Result<bool> {
        if ACTIVATION_SCALES.iter().any(|ending| name.ends_with(ending)) {
            return Ok(true);
        }
        Ok(self.is_spare(name) && self.words(name, None)?.iter().all(|word| *word == 0))
    }

    /// AutoGPTQ gives every matrix a bias, and compressed-tensors may store its zero points.
    pub(crate) fn is_spare(&self, name: &str) -> bool {
        name.ends_with(".weight_zero_point")
            || name.strip_suffix(".bias").is_some_and(|it| self.has(&format!("{it}.qweight")))
    }

    fn ensure_shape(&self, name: &str, shapes: &[Vec<usize>]) -> Result<()> {
        let entry = self.entry(name)?;
        ensure!(
            shapes.contains(&entry.shape),
            "{}: tensor `{name}` has shape {:?} and config.json calls for {:?}; \
             check that both are from one checkpoint",
            self.files[entry.file].label,
            entry.shape,
            shapes[0]
        );
        Ok(())
    }

    fn ensure_type(&self, name: &str, is_integer: bool) -> Result<()> {
        let entry = self.entry(name)?;
        let (fits, wanted) = match is_integer {
            true => (entry.dtype == Dtype::I32, "I32"),
            false => (float_type(entry.dtype).is_some(), "bf16, fp16 or f32"),
        };
        let (file, dtype) = (&self.files[entry.file].label, entry.dtype);
        let message = || {
            format!(
                "{file}: tensor `{name}` is {dtype}, which is not implemented; it must be {wanted}"
            )
        };
        ensure!(fits, RefusalKind::Unsupported.because(message()));
        Ok(())
    }

    pub(super) fn encoding(&self, spec: &TensorSpec) -> Result<Encoding> {
        let (name, shape) = spec.stored();
        let module = name.strip_suffix(".weight").filter(|_| shape.len() == 2 && !self.has(name));
        if let Some(module) = module.filter(|module| self.has(&format!("{module}.qweight"))) {
            return self.packed(module, [shape[0], shape[1]]);
        }
        self.ensure_shape(name, &[shape.to_vec()])?;
        let entry = self.entry(name)?;
        let scales = [format!("{name}_scale_inv"), format!("{name}_scale")];
        let stored_scales = scales.iter().find(|name| self.has(name));
        match (entry.dtype, &self.quantization) {
            (dtype, _) if float_type(dtype).is_some() => Ok(Encoding::Float),
            (Dtype::F8_E4M3, Some(quantization @ Quantization::Fp8(granularities)))
                if spec.is_matrix() =>
            {
                let usual = &scales[usize::from(quantization.block().is_none())];
                self.fp8(stored_scales.unwrap_or(usual), shape, granularities)
            }
            (dtype, _) => {
                // Scales without their `quantization_config` mean that the config is wrong.
                let is_damaged = dtype == Dtype::F8_E4M3 && stored_scales.is_some();
                let kind =
                    if is_damaged { RefusalKind::BadInput } else { RefusalKind::Unsupported };
                bail!(kind.because(format!(
                    "{}: tensor `{name}` is {dtype}; use bf16, fp16, f32, or FP8 with a `quantization_config`",
                    self.files[entry.file].label
                )))
            }
        }
    }

    /// `shape` is that of the matrix, after the number of experts if it is fused.
    fn fp8(
        &self,
        scales: &str,
        shape: &[usize],
        granularities: &[Granularity],
    ) -> Result<Encoding> {
        let (experts, matrix) = shape.split_at(shape.len() - 2);
        self.ensure_type(scales, false)?;
        let mut checks = granularities.iter().map(|granularity| {
            let (block, shapes) = granularity.shapes([matrix[0], matrix[1]]);
            let shapes: Vec<_> = shapes.iter().map(|shape| [experts, shape].concat()).collect();
            self.ensure_shape(scales, &shapes).map(|()| Encoding::Fp8(scales.to_owned(), block))
        });
        let first = checks.next().expect("FP8 has a granularity");
        checks.fold(first, |found, other| found.or_else(|error| other.or(Err(error))))
    }

    fn packed(&self, module: &str, [rows, cols]: [usize; 2]) -> Result<Encoding> {
        let Some(Quantization::Packed(packing)) = self.quantization else {
            bail!(
                "{}: tensor `{module}.qweight` is packed, and no `quantization_config` says how; \
                 check that config.json is this checkpoint's",
                self.label
            );
        };
        let per_word = 32 / packing.bits;
        let groups = cols.div_ceil(packing.group_size.unwrap_or(cols));
        let words = match packing.format {
            PackedFormat::Awq => vec![cols, rows.div_ceil(per_word)],
            PackedFormat::Gptq | PackedFormat::GptqV2 => vec![cols.div_ceil(per_word), rows],
        };
        let has_index = packing.desc_act || self.has(&format!("{module}.g_idx"));
        let parts = [
            ("qweight", words),
            ("scales", vec![groups, rows]),
            ("qzeros", vec![groups, rows.div_ceil(per_word)]),
        ];
        for (part, shape) in parts.into_iter().chain(has_index.then(|| ("g_idx", vec![cols]))) {
            let name = format!("{module}.{part}");
            self.ensure_shape(&name, &[shape])?;
            self.ensure_type(&name, part != "scales")?;
        }
        Ok(Encoding::Packed(module.to_owned(), packing))
    }
}
