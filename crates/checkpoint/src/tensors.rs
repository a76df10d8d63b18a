//! Safetensors files, one or indexed, read a cut at a time.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Component, Path},
    sync::OnceLock,
};

use anyhow::{Context, Result, bail, ensure};
use safetensors::{Dtype, tensor::Metadata};
use tpgate_base::digest::Digest;
use tpgate_numerics::{
    precision::Precision,
    weight::{self, Weight},
};
use xxhash_rust::xxh3::Xxh3Default;

use super::{
    layout::{TensorSlice, TensorSpec},
    source::{Blob, Source},
};

const INDEX: &str = "model.safetensors.index.json";
const MAX_HEADER_BYTES: usize = 100_000_000;
/// Reads are cut to about this size, which stays in a core's cache.
const SLAB_BYTES: usize = 256 << 10;

struct Entry {
    file: usize,
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: std::ops::Range<usize>,
    digest: OnceLock<Digest>,
}

pub struct Tensors {
    /// The file that lists the tensors.
    pub label: String,
    files: Vec<Blob>,
    entries: BTreeMap<String, Entry>,
    /// The rows and columns that share one FP8 scale.
    block: Option<[usize; 2]>,
}

pub fn scale_name(weight: &str) -> String {
    format!("{weight}_scale_inv")
}

fn float_type(dtype: Dtype) -> Option<Precision> {
    match dtype {
        Dtype::F32 => Some(Precision::Fp32),
        Dtype::F16 => Some(Precision::Fp16),
        Dtype::BF16 => Some(Precision::Bf16),
        _ => None,
    }
}

fn e4m3(byte: u8) -> f32 {
    let (exponent, fraction) = (i32::from(byte >> 3 & 15), f32::from(byte & 7) / 8.0);
    let size = match (exponent, byte & 7) {
        (15, 7) => f32::NAN,
        (0, _) => fraction / 64.0,
        _ => (1.0 + fraction) * 2f32.powi(exponent - 7),
    };
    if byte >= 128 { -size } else { size }
}

fn read_header(file: &Blob) -> Result<(usize, Metadata)> {
    let mut length = [0; 8];
    ensure!(file.size >= length.len(), "truncated: only {} bytes", file.size);
    file.read_at(0, &mut length)?;
    let length = u64::from_le_bytes(length) as usize;
    ensure!(
        length <= MAX_HEADER_BYTES.min(file.size - 8),
        "truncated, or not safetensors (a Git LFS pointer?): it claims a header of {length} bytes"
    );
    let mut header = vec![0; length];
    file.read_at(8, &mut header)?;
    let metadata: Metadata = serde_json::from_slice(&header).context("its header is broken")?;
    let expected = metadata.data_len().saturating_add(8 + length);
    ensure!(
        file.size == expected,
        "truncated or padded: {} bytes where its header says {expected}",
        file.size
    );
    Ok((8 + length, metadata))
}

fn indexed_files(source: &Source) -> Result<Vec<Blob>> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let Some(index) = source.optional(INDEX)? else {
        return Ok(vec![source.required("model.safetensors")?]);
    };
    let names: BTreeSet<String> = index.json::<Index>()?.weight_map.into_values().collect();
    let open = |name: &String| {
        ensure!(
            Path::new(name).components().all(|part| matches!(part, Component::Normal(_))),
            "{}: `weight_map` names {name:?}, which is outside the checkpoint",
            index.label
        );
        source.required(name)
    };
    names.iter().map(open).collect()
}

impl Tensors {
    pub fn open(source: &Source, block: Option<[usize; 2]>) -> Result<Self> {
        let (label, files) = match source.optional("model.safetensors")? {
            Some(file) => (file.label.clone(), vec![file]),
            None => (source.label(INDEX), indexed_files(source)?),
        };
        let mut entries = BTreeMap::new();
        for (file, blob) in files.iter().enumerate() {
            let (start, metadata) = read_header(blob).map_err(|error| {
                anyhow::anyhow!("{}: {error:#}; copy or download it again", blob.label)
            })?;
            for (name, info) in metadata.tensors() {
                let bytes = start + info.data_offsets.0..start + info.data_offsets.1;
                let (dtype, shape, digest) = (info.dtype, info.shape.clone(), OnceLock::new());
                let earlier =
                    entries.insert(name.clone(), Entry { file, dtype, shape, bytes, digest });
                ensure!(
                    earlier.is_none(),
                    "{}: tensor `{name}` is also in another file",
                    blob.label
                );
            }
        }
        Ok(Self { label, files, entries, block })
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    pub fn has(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    fn entry(&self, name: &str) -> Result<&Entry> {
        self.entries.get(name).with_context(|| {
            format!(
                "{}: tensor `{name}` is missing; check that config.json is this checkpoint's",
                self.label
            )
        })
    }

    /// `None` for FP8.
    pub fn stored_as(&self, name: &str) -> Result<Option<Precision>> {
        Ok(float_type(self.entry(name)?.dtype))
    }

    pub fn validate(&self, name: &str, shape: &[usize]) -> Result<()> {
        let entry = self.entry(name)?;
        let file = &self.files[entry.file].label;
        ensure!(
            entry.shape == shape,
            "{file}: tensor `{name}` has shape {:?} and config.json calls for {shape:?}; \
             check that both are from one checkpoint",
            entry.shape
        );
        match (entry.dtype, self.block, shape) {
            (Dtype::F8_E4M3, Some([tall, wide]), [rows, cols]) => {
                self.validate(&scale_name(name), &[rows.div_ceil(tall), cols.div_ceil(wide)])
            }
            (dtype, ..) if float_type(dtype).is_some() => Ok(()),
            (dtype, ..) => bail!(
                "{file}: tensor `{name}` is {dtype}; use bf16, fp16, f32, or FP8 with a `quantization_config`"
            ),
        }
    }

    /// Of the tensor's bytes as stored, which are streamed and not kept.
    pub fn digest(&self, name: &str) -> Result<Digest> {
        let entry = self.entry(name)?;
        if let Some(digest) = entry.digest.get() {
            return Ok(*digest);
        }
        let (mut hasher, mut slab) =
            (Xxh3Default::new(), vec![0; SLAB_BYTES.min(entry.bytes.len())]);
        for start in entry.bytes.clone().step_by(SLAB_BYTES) {
            let slab = &mut slab[..SLAB_BYTES.min(entry.bytes.end - start)];
            self.files[entry.file].read_at(start, slab)?;
            hasher.update(slab);
        }
        Ok(*entry.digest.get_or_init(|| Digest(hasher.digest())))
    }

    /// Fills `out` with the stored bytes of a cut.
    fn copy(&self, entry: &Entry, cut: &TensorSlice, mut out: &mut [u8]) -> Result<()> {
        let (stride, size) = (entry.bytes.len() / entry.shape[0], entry.dtype.bitsize() / 8);
        let (skipped, kept) = (cut.cols.start * size, cut.cols.len() * size);
        // Stepping over a short gap costs more than reading it.
        let together = if stride - kept > 8192 { 1 } else { (SLAB_BYTES / stride).max(1) };
        let (file, mut slab) = (&self.files[entry.file], Vec::new());
        for rows in &cut.rows {
            for first in rows.clone().step_by(together) {
                let count = together.min(rows.end - first);
                let to;
                (to, out) = out.split_at_mut(count * kept);
                let offset = entry.bytes.start + first * stride + skipped;
                if kept == stride || count == 1 {
                    file.read_at(offset, to)?;
                    continue;
                }
                slab.resize((count - 1) * stride + kept, 0);
                file.read_at(offset, &mut slab)?;
                for (to, from) in to.chunks_exact_mut(kept).zip(slab.chunks(stride)) {
                    to.copy_from_slice(&from[..kept]);
                }
            }
        }
        Ok(())
    }

    fn stored(&self, entry: &Entry, cut: &TensorSlice) -> Result<Weight> {
        let precision = float_type(entry.dtype).context("a scale must be bf16, fp16 or f32")?;
        let mut weight = Weight::zeros(cut.row_count(), cut.cols.len(), precision);
        self.copy(entry, cut, weight.bytes_mut())?;
        Ok(weight)
    }

    /// A cut of a validated tensor. Matrices are rounded to `precision`, but are not widened for
    /// fp32, which they already hold exactly.
    pub fn read(
        &self,
        spec: &TensorSpec,
        cut: &TensorSlice,
        precision: Precision,
    ) -> Result<Weight> {
        let entry = self.entry(&spec.name)?;
        let Some(stored) = float_type(entry.dtype) else {
            return self.dequantize(spec, cut, precision);
        };
        let weight = self.stored(entry, cut)?;
        if stored == precision || precision == Precision::Fp32 || !spec.is_matrix() {
            return Ok(weight);
        }
        let mut converted = Weight::zeros(weight.rows, weight.cols, precision);
        for (slab, bytes) in weight.bytes().chunks(SLAB_BYTES / 4).enumerate() {
            converted.set(slab * SLAB_BYTES / 4 / stored.bytes(), &weight::widen(stored, bytes));
        }
        Ok(converted)
    }

    /// The scale of each block of an FP8 tensor.
    pub fn scales(&self, name: &str) -> Result<Weight> {
        let scales = self.entry(&scale_name(name))?;
        let rows = std::iter::once(0..scales.shape[0]).collect();
        self.stored(scales, &TensorSlice { rows, cols: 0..scales.shape[1] })
    }

    /// Scales are looked up by an element's place in the whole tensor, so a cut may split a block.
    fn dequantize(
        &self,
        spec: &TensorSpec,
        cut: &TensorSlice,
        precision: Precision,
    ) -> Result<Weight> {
        let [tall, wide] = self.block.context("FP8 without a block size")?;
        let scales = self.scales(&spec.name)?;
        let mut bytes = vec![0; cut.row_count() * cut.cols.len()];
        self.copy(self.entry(&spec.name)?, cut, &mut bytes)?;
        let table: Vec<f32> = (0..=255).map(e4m3).collect();
        let blocks: Vec<usize> = cut.cols.clone().map(|col| col / wide).collect();
        let mut weight = Weight::zeros(cut.row_count(), cut.cols.len(), precision);
        let rows = cut.rows.iter().cloned().flatten().zip(bytes.chunks_exact(cut.cols.len()));
        for (index, (row, bytes)) in rows.enumerate() {
            let scales = scales.row(row / tall);
            let value = |(&byte, &block): (&u8, &usize)| table[usize::from(byte)] * scales[block];
            weight.set(
                index * bytes.len(),
                &bytes.iter().zip(&blocks).map(value).collect::<Vec<_>>(),
            );
        }
        Ok(weight)
    }
}
