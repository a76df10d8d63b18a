//! Finds the stored tensors that make up a weight, and checks their types and shapes.

use anyhow::{Error, Result, ensure};
use safetensors::Dtype;
use tpgate_base::refusal::RefusalKind;
use tpgate_numerics::precision::Precision;

use super::{Tensors, float_type};
use crate::{
    layout::TensorSpec,
    quantization::{Format, Granularity, Inputs, Integers, KNOWN, PackedFormat, Packing},
};

/// The endings of the tensors with which an engine quantises activations or its KV cache.
const ACTIVATION_SCALES: [&str; 10] = [
    "input_scale",
    "input_global_scale",
    "input_zero_point",
    "output_scale",
    "activation_scale",
    "q_scale",
    "k_scale",
    "v_scale",
    "kv_scale",
    "prob_scale",
];
/// What a module's packed matrix may be called, in place of `weight`.
const PACKED: [&str; 2] = [".qweight", ".weight_packed"];
const FLOATS: [Dtype; 3] = [Dtype::BF16, Dtype::F16, Dtype::F32];
const ONE_NUMBER: [&[usize]; 3] = [&[1], &[], &[1, 1]];

pub(crate) fn is_activation_scale(name: &str) -> bool {
    ACTIVATION_SCALES.iter().any(|ending| name.ends_with(ending))
}

pub(super) enum Encoding {
    Float,
    ByRows(Box<ByRows>),
    /// The path of the module whose `qweight`, `qzeros` and `scales` hold the matrix.
    Packed(String, Packing, Option<Order>),
}

/// The tensors of a matrix that is stored one row after another.
pub(super) struct ByRows {
    pub values: String,
    pub element: Element,
    pub scales: String,
    /// How many rows and columns share a scale.
    pub block: [usize; 2],
    pub global_scale: Option<GlobalScale>,
    pub zero_points: Option<String>,
    pub order: Option<Order>,
    /// The type to which the format's own library rounds the matrix as it unpacks it.
    pub unpacked_to: Precision,
    pub inputs: Inputs,
}

#[derive(Clone, Copy)]
pub(super) enum Element {
    E4m3,
    E2m1,
    /// A byte in two's complement.
    Signed,
    /// An integer of this many bits, to which half of their range has been added.
    Offset(usize),
}

/// A scale on all the other scales of a matrix.
pub(super) struct GlobalScale {
    pub tensor: String,
    pub divides: bool,
}

/// The tensor that gives each column's group, and whether the config has them reordered.
pub(super) struct Order {
    pub tensor: String,
    /// The words for a config that does not.
    pub denial: &'static str,
    pub is_reordered: bool,
}

impl Element {
    pub fn bits(self) -> usize {
        match self {
            Self::E4m3 | Self::Signed => 8,
            Self::E2m1 => 4,
            Self::Offset(bits) => bits,
        }
    }
}

impl Granularity {
    /// The rows and columns that share a scale, and the shapes that the scales may be stored in.
    fn shapes(self, [rows, cols]: [usize; 2]) -> ([usize; 2], Vec<Vec<usize>>) {
        match self {
            Self::Tensor => ([rows, cols], ONE_NUMBER.map(Vec::from).into()),
            Self::Channel => ([1, cols], vec![vec![rows, 1], vec![rows]]),
            Self::Block(size) => {
                let (down, across) = (rows.div_ceil(size[0]), cols.div_ceil(size[1]));
                (size, vec![vec![down, across], vec![down, 1, across, 1]])
            }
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
            Encoding::ByRows(it) => {
                let shape = Some(format!("{name}_shape")).filter(|it| self.has(it));
                let [global, order] =
                    [it.global_scale.map(|it| it.tensor), it.order.map(|it| it.tensor)];
                [Some(it.values), Some(it.scales), global, it.zero_points, order, shape]
                    .into_iter()
                    .flatten()
                    .collect()
            }
            Encoding::Packed(module, _, order) => {
                let parts = ["qweight", "qzeros", "scales"].map(|it| format!("{module}.{it}"));
                parts.into_iter().chain(order.map(|it| it.tensor)).collect()
            }
        })
    }

    /// What the scheme that a matrix is stored in says of its input.
    pub(crate) fn inputs(&self, spec: &TensorSpec) -> Result<Inputs> {
        Ok(if let Encoding::ByRows(it) = self.encoding(spec)? {
            it.inputs
        } else {
            Inputs::Unquantized
        })
    }

    /// For a matrix in FP8, the name of its scales, and how many rows and columns share one.
    pub(crate) fn fp8_scales(&self, spec: &TensorSpec) -> Result<Option<(String, [usize; 2])>> {
        Ok(match self.encoding(spec)? {
            Encoding::ByRows(it) if matches!(it.element, Element::E4m3) => {
                Some((it.scales, it.block))
            }
            _ => None,
        })
    }

    /// The value of a tensor that must be a single scale.
    pub(crate) fn one_scale(&self, name: String) -> Result<f32> {
        let name = self.checked(name, &FLOATS, &ONE_NUMBER)?;
        let scale = self.floats(&name, None)?[0];
        ensure!(
            scale.is_normal() && scale > 0.0,
            "{}: tensor `{name}` is {scale}, and a scale must be above 0; calibrate the checkpoint again",
            self.label
        );
        Ok(scale)
    }

    /// Whether a quantisation tool left this tensor, and it has no effect on the weights.
    pub(crate) fn is_left_by_quantization(&self, name: &str) -> Result<bool> {
        if is_activation_scale(name) {
            return Ok(true);
        }
        Ok(self.is_spare(name) && self.words(name, None)?.iter().all(|word| *word == 0))
    }

    /// AutoGPTQ gives every matrix a bias, and compressed-tensors may store its zero points.
    pub(crate) fn is_spare(&self, name: &str) -> bool {
        name.ends_with(".weight_zero_point")
            || name.strip_suffix(".bias").is_some_and(|it| self.has(&format!("{it}.qweight")))
    }

    fn ensure_shape(&self, name: &str, shapes: &[impl AsRef<[usize]>]) -> Result<()> {
        let entry = self.entry(name)?;
        ensure!(
            shapes.iter().any(|it| it.as_ref() == entry.shape),
            "{}: tensor `{name}` has shape {:?} and config.json calls for {:?}; \
             check that both are from one checkpoint",
            self.files[entry.file].label,
            entry.shape,
            shapes[0].as_ref()
        );
        Ok(())
    }

    /// Returns the name of a tensor if it has one of these types and shapes.
    fn checked(
        &self,
        name: String,
        types: &[Dtype],
        shapes: &[impl AsRef<[usize]>],
    ) -> Result<String> {
        let entry = self.entry(&name)?;
        let (file, dtype) = (&self.files[entry.file].label, entry.dtype);
        let wanted = || Vec::from_iter(types.iter().map(Dtype::to_string)).join(" or ");
        ensure!(
            types.contains(&dtype),
            RefusalKind::Unsupported.because(format!(
                "{file}: tensor `{name}` is {dtype}, which is not implemented; it must be {}",
                wanted()
            ))
        );
        self.ensure_shape(&name, shapes).map(|()| name)
    }

    pub(super) fn encoding(&self, spec: &TensorSpec) -> Result<Encoding> {
        let (name, shape) = spec.stored();
        let module = name.strip_suffix(".weight").unwrap_or(name);
        let may_be_packed = shape.len() == 2 && !self.has(name);
        let mut packed = PACKED.iter().filter(|_| may_be_packed).map(|it| format!("{module}{it}"));
        let blocks = || Some(format!("{name}_blocks")).filter(|it| self.has(it));
        let stored = packed.find(|it| self.has(it)).or_else(blocks).unwrap_or(name.to_owned());
        if stored == name && float_type(self.entry(name)?.dtype).is_some() {
            return self.ensure_shape(name, &[shape]).map(|()| Encoding::Float);
        }
        let (ending, dtype) = (&stored[module.len()..], self.entry(&stored)?.dtype);
        let in_format = |(format, inputs)| {
            let element = match (format, ending, dtype) {
                (Format::Packed(packing), ".qweight", _) => {
                    return Some(self.packed(module, spec, packing));
                }
                (Format::Fp8(_) | Format::Mxfp8, ".weight" | "", Dtype::F8_E4M3) => Element::E4m3,
                (Format::Int(_), ".weight", Dtype::I8) => Element::Signed,
                (Format::Int(it), ".weight_packed", Dtype::I32) => Element::Offset(it.bits),
                (Format::Nvfp4 | Format::Mxfp4, ".weight" | ".weight_packed", Dtype::U8) => {
                    Element::E2m1
                }
                (Format::Mxfp4, "_blocks", Dtype::U8) => Element::E2m1,
                _ => return None,
            };
            Some(self.by_rows(spec, &stored, format, element, inputs))
        };
        let formats =
            self.quantization.as_ref().filter(|_| spec.is_matrix()).map(|it| it.formats_of(module));
        // The first format that fits is taken. If none does, the first one's error is the likeliest cause.
        let found = formats.into_iter().flatten().filter_map(in_format);
        let found = found.reduce(|found, other| found.or_else(|error| other.or(Err(error))));
        found.unwrap_or_else(|| Err(self.unknown_packing(&stored, name, dtype)))
    }

    fn unknown_packing(&self, stored: &str, weight: &str, dtype: Dtype) -> Error {
        let has_scales =
            ["_scale", "_scale_inv"].iter().any(|it| self.has(&format!("{weight}{it}")));
        // Parts of a format that tpgate reads, without their settings, mean that the config is wrong.
        let is_damaged = stored != weight || dtype == Dtype::F8_E4M3 && has_scales;
        let kind = if is_damaged { RefusalKind::BadInput } else { RefusalKind::Unsupported };
        let why = match &self.quantization {
            Some(declared) => format!("which is no packing of the declared {declared}"),
            None => "and no `quantization_config` says how it is packed".to_owned(),
        };
        let advice = format!("use the config.json of these weights, in bf16, fp16, f32, {KNOWN}");
        kind.because(format!("{}: tensor `{stored}` is {dtype}, {why}; {advice}", self.label))
            .into()
    }

    fn by_rows(
        &self,
        spec: &TensorSpec,
        values: &str,
        format: Format,
        element: Element,
        inputs: Inputs,
    ) -> Result<Encoding> {
        let ((name, shape), [rows, cols]) = (spec.stored(), spec.stored_matrix());
        let per_value = self.entry(values)?.dtype.bitsize() / element.bits();
        let mut packed = shape.to_vec();
        packed[shape.len() - 1] = shape[shape.len() - 1].div_ceil(per_value);
        // gpt-oss gives the 16 bytes that share a scale a dimension of their own.
        let in_blocks = values.ends_with("_blocks");
        if in_blocks {
            packed.splice(shape.len() - 1.., [cols.div_ceil(32), 16]);
        }
        self.ensure_shape(values, &[packed])?;

        let (granularity, types): (_, &[Dtype]) = match format {
            Format::Fp8(granularity) | Format::Int(Integers { granularity, .. }) => {
                (granularity, &FLOATS)
            }
            Format::Nvfp4 => (Granularity::Block([1, 16]), &[Dtype::F8_E4M3]),
            _ => (Granularity::Block([1, 32]), &[Dtype::U8, Dtype::F8_E8M0]),
        };
        let (block, mut shapes) = granularity.shapes([rows, cols]);
        for own in &mut shapes {
            if spec.place().1 {
                own.reverse();
            }
            own.splice(..0, shape[..shape.len() - 2].iter().copied());
        }
        let mut names = [if in_blocks { "scales" } else { "scale" }, "scale_inv"]
            .map(|it| format!("{name}_{it}"));
        if matches!(format, Format::Fp8(Granularity::Block(_))) {
            names.reverse();
        }
        let scales = names.iter().find(|it| self.has(it)).unwrap_or(&names[0]);
        let mut found = ByRows {
            values: values.to_owned(),
            element,
            scales: self.checked(scales.clone(), types, &shapes)?,
            block,
            global_scale: None,
            zero_points: None,
            order: None,
            unpacked_to: Precision::Fp32,
            inputs,
        };
        match format {
            Format::Int(integers) => self.add_integer_parts(&mut found, spec, integers, &shapes)?,
            // compressed-tensors calls its values `weight_packed`, and ModelOpt calls them `weight`.
            Format::Nvfp4 => {
                let divides = values != name;
                let ending = if divides { "_global_scale" } else { "_scale_2" };
                let tensor = self.checked(format!("{name}{ending}"), &FLOATS, &ONE_NUMBER)?;
                found.global_scale = Some(GlobalScale { tensor, divides });
                found.unpacked_to = if divides { Precision::Bf16 } else { Precision::Fp32 };
            }
            _ => {}
        }
        Ok(Encoding::ByRows(found.into()))
    }

    /// `shapes` are those that its scales may have.
    fn add_integer_parts(
        &self,
        found: &mut ByRows,
        spec: &TensorSpec,
        integers: Integers,
        shapes: &[Vec<usize>],
    ) -> Result<()> {
        let (name, [rows, cols]) = (spec.stored().0, spec.stored_matrix());
        found.unpacked_to = self.stored_as(&found.scales).unwrap_or(Precision::Fp32);
        found.order = self.order(
            format!("{name}_g_idx"),
            "`actorder` is not \"group\"",
            integers.is_reordered,
            cols,
        )?;
        if integers.has_zero_points {
            let zeros = format!("{name}_zero_point");
            let may_be_packed = matches!(found.element, Element::Offset(_)) && found.block[0] == 1;
            let words = [rows.div_ceil(32 / integers.bits), cols.div_ceil(found.block[1])];
            found.zero_points = Some(match self.entry(&zeros)?.dtype {
                Dtype::I32 if may_be_packed => self.checked(zeros, &[Dtype::I32], &[words])?,
                _ => self.checked(zeros, &[Dtype::I8], shapes)?,
            });
        }
        Ok(())
    }

    fn order(
        &self,
        name: String,
        denial: &'static str,
        is_reordered: bool,
        cols: usize,
    ) -> Result<Option<Order>> {
        let tensor =
            (is_reordered || self.has(&name)).then(|| self.checked(name, &[Dtype::I32], &[[cols]]));
        Ok(tensor.transpose()?.map(|tensor| Order { tensor, denial, is_reordered }))
    }

    fn packed(&self, module: &str, spec: &TensorSpec, packing: Packing) -> Result<Encoding> {
        let ([rows, cols], per_word) = (spec.stored_matrix(), 32 / packing.bits);
        let groups = cols.div_ceil(packing.group_size.unwrap_or(cols));
        let words = match packing.format {
            PackedFormat::Awq => [cols, rows.div_ceil(per_word)],
            PackedFormat::Gptq | PackedFormat::GptqV2 => [cols.div_ceil(per_word), rows],
        };
        let name = |part| format!("{module}.{part}");
        self.checked(name("qweight"), &[Dtype::I32], &[words])?;
        self.checked(name("scales"), &FLOATS, &[[groups, rows]])?;
        self.checked(name("qzeros"), &[Dtype::I32], &[[groups, rows.div_ceil(per_word)]])?;
        let order = self.order(name("g_idx"), "`desc_act` is false", packing.desc_act, cols)?;
        Ok(Encoding::Packed(module.to_owned(), packing, order))
    }
}
