//! Opens and digests the tensors in safetensors: either one file, or several files with an index.

mod dequantize;
mod encoding;
mod held;
mod packed;
mod slices;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    path::{Component, Path},
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use safetensors::{Dtype, tensor::Metadata};
use tpgate_base::{digest::Digest, refusal::RefusalKind};
use tpgate_numerics::precision::Precision;
use xxhash_rust::xxh3::Xxh3Default;

pub use self::dequantize::Scales;
pub(crate) use self::encoding::is_activation_scale;
use super::{
    layout::TensorSpec,
    lock,
    quantization::Quantization,
    source::{OpenFile, Source},
};

pub(crate) const INDEX: &str = "model.safetensors.index.json";
const MAX_HEADER_BYTES: usize = 100_000_000;
/// Buffered reads are split into pieces of about this size, which fits in a CPU core's cache.
const READ_BYTES: usize = 256 << 10;

struct Entry {
    file: usize,
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Range<usize>,
    digest: OnceLock<Digest>,
    /// The part of the digest that earlier reads have already computed.
    running: Mutex<Option<Box<RunningDigest>>>,
}

/// The hash of a tensor's first `bytes`.
#[derive(Default)]
struct RunningDigest {
    hasher: Xxh3Default,
    bytes: usize,
}

#[derive(Default)]
pub struct Tensors {
    /// The name, for error messages, of the file that lists the tensors.
    pub label: String,
    files: Vec<OpenFile>,
    /// The length of each file's header.
    header_bytes: Vec<usize>,
    entries: BTreeMap<String, Entry>,
    pub(super) quantization: Option<Quantization>,
    /// The quantised matrix that was read last. A matrix is read in many small slices
    /// of rows, and a packed one stores each row scattered over the whole tensor.
    last_quantized: Last<dequantize::Quantized>,
    /// The same for an expert's matrix that is stored transposed, with its bytes by rows.
    last_transposed: Last<Vec<u8>>,
    on_change: OnceLock<ChangeHandler>,
    /// The held slices, by the names of their matrices.
    held: Mutex<BTreeMap<String, Arc<held::Held>>>,
    is_digesting: AtomicBool,
}

/// The name of a stored matrix's tensor, and its expert if that holds several.
type Place = (String, Option<usize>);

/// What was worked out for the latest stored matrix.
struct Last<T>(Mutex<Option<(Place, Arc<T>)>>);

impl<T> Default for Last<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Last<T> {
    fn get(&self, spec: &TensorSpec, make: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        let (mut last, name, expert) = (lock(&self.0), spec.stored().0, spec.place().0);
        let value = match last.take().filter(|(at, _)| at.0 == name && at.1 == expert) {
            Some((_, value)) => value,
            None => Arc::new(make()?),
        };
        *last = Some(((name.to_owned(), expert), value.clone()));
        Ok(value)
    }
}

type ChangeHandler = Box<dyn Fn(&str) + Send + Sync>;

fn float_type(dtype: Dtype) -> Option<Precision> {
    match dtype {
        Dtype::F32 => Some(Precision::Fp32),
        Dtype::F16 => Some(Precision::Fp16),
        Dtype::BF16 => Some(Precision::Bf16),
        _ => None,
    }
}

fn read_header(file: &OpenFile) -> Result<(usize, Metadata)> {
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

fn indexed_files(source: &Source) -> Result<Vec<OpenFile>> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let Some(index) = source.optional(INDEX)? else {
        let advice = "pickled weights such as pytorch_model.bin are not read, since they can run \
            code, so convert those with: python3 -c 'import sys, transformers; d = sys.argv[1]; \
            transformers.AutoModelForCausalLM.from_pretrained(d).save_pretrained(d)' FOLDER";
        bail!(source.missing("model.safetensors", advice));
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
    pub fn open(source: &Source) -> Result<Self> {
        let mut tensors = match source.optional("model.safetensors")? {
            Some(file) => Self::of_file(file),
            None => Self::of_files(source.label(INDEX), indexed_files(source)?),
        }?;
        for (name, entry) in &mut tensors.entries {
            entry.digest = source.known_digest(name).map_or_else(OnceLock::new, OnceLock::from);
        }
        Ok(tensors)
    }

    pub(crate) fn of_file(file: OpenFile) -> Result<Self> {
        Self::of_files(file.label.clone(), vec![file])
    }

    fn of_files(label: String, files: Vec<OpenFile>) -> Result<Self> {
        let (mut entries, mut header_bytes) = (BTreeMap::new(), Vec::new());
        for (file, opened) in files.iter().enumerate() {
            let label = &opened.label;
            let (start, metadata) = read_header(opened)
                .map_err(|error| anyhow!("{label}: {error:#}; copy or download it again"))?;
            header_bytes.push(start);
            for (name, info) in metadata.tensors() {
                let bytes = start + info.data_offsets.0..start + info.data_offsets.1;
                let (dtype, shape, digest) = (info.dtype, info.shape.clone(), OnceLock::new());
                let entry = Entry { file, dtype, shape, bytes, digest, running: Mutex::default() };
                let earlier = entries.insert(name.clone(), entry);
                ensure!(earlier.is_none(), "{label}: tensor `{name}` is also in another file");
            }
        }
        Ok(Self { label, files, header_bytes, entries, ..Self::default() })
    }

    /// Sets a function that is told which file has changed and how, before the read that found the
    /// change fails.
    pub fn on_change(&self, handler: impl Fn(&str) + Send + Sync + 'static) {
        let _ = self.on_change.set(Box::new(handler));
    }

    /// Passes on the result of reading a tensor, unless its file has changed since it was opened.
    /// Bytes of two checkpoints would look like a rank's wrong arithmetic.
    fn unless_changed<T>(&self, entry: &Entry, read: Result<T>) -> Result<T> {
        let is_intact = |other: &Entry| {
            let Some(then) = other.digest.get() else { return true };
            self.hash(other, None).is_ok_and(|now| now == *then)
        };
        let same_bytes =
            || self.entries.values().filter(|other| other.file == entry.file).all(is_intact);
        let file = &self.files[entry.file];
        let Some(change) = file.on_disk().and_then(|it| it.change(same_bytes)) else { return read };
        let what = format!("{} was {change} after it was opened", file.label);
        self.on_change.get().inspect(|handler| handler(&what));
        bail!(RefusalKind::Io.because(format!("{what}; try again once nothing is writing to it")))
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    pub fn has(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    pub(crate) fn shape(&self, name: &str) -> Option<&[usize]> {
        Some(&self.entries.get(name)?.shape)
    }

    fn entry(&self, name: &str) -> Result<&Entry> {
        let advice = "check that config.json is this checkpoint's";
        let missing = || format!("{}: tensor `{name}` is missing; {advice}", self.label);
        self.entries.get(name).with_context(missing)
    }

    /// The precision that a tensor is stored in, or `None` if it is quantised.
    pub fn stored_as(&self, name: &str) -> Option<Precision> {
        float_type(self.entries.get(name)?.dtype)
    }

    /// The digest of a tensor's bytes as they are stored. Whatever of it was not read under
    /// [`Self::digesting`] is streamed through a small buffer. The digest is cached.
    pub fn digest(&self, name: &str) -> Result<Digest> {
        let entry = self.entry(name)?;
        if let Some(digest) = entry.digest.get() {
            return Ok(*digest);
        }
        let running = lock(&entry.running).take();
        let digest = self.unless_changed(entry, self.hash(entry, running))?;
        Ok(*entry.digest.get_or_init(|| digest))
    }

    pub(crate) fn known_digests(&self) -> BTreeMap<String, Digest> {
        let known = |(name, entry): (&String, &Entry)| Some((name.clone(), *entry.digest.get()?));
        self.entries.iter().filter_map(known).collect()
    }

    /// The name of each file, and the bytes of its header.
    pub(crate) fn header_places(&self) -> Vec<(&str, Range<usize>)> {
        let headers = self.files.iter().zip(&self.header_bytes);
        headers.map(|(file, &end)| (&*file.name, 0..end)).collect()
    }

    /// The name of the file that has a tensor, and the bytes of its `rows` or of all of it.
    pub(crate) fn place(
        &self,
        name: &str,
        rows: Option<Range<usize>>,
    ) -> Result<(&str, Range<usize>)> {
        let Entry { file, shape, bytes, .. } = self.entry(name)?;
        let at = |row: usize| bytes.start + row.min(shape[0]) * (bytes.len() / shape[0].max(1));
        let range = rows.map_or(bytes.clone(), |rows| at(rows.start)..at(rows.end));
        Ok((&self.files[*file].name, range))
    }

    /// It is the same for two processes of one host only if they read the same files.
    pub fn identity(&self) -> Option<Digest> {
        let files: Option<Vec<_>> =
            self.files.iter().map(|it| Some(it.on_disk()?.identity())).collect();
        Some(Digest::of(files?.as_flattened()))
    }

    pub fn stored_bytes(&self, name: &str) -> usize {
        self.entries.get(name).map_or(0, |entry| entry.bytes.len())
    }

    /// Takes a digest from another process with the same [`Self::identity`].
    pub fn accept_digest(&self, name: &str, digest: Digest) -> Result<()> {
        let _ = self.entry(name)?.digest.set(digest);
        Ok(())
    }

    /// Runs `work`. A tensor that it reads in order from the first byte is hashed on the way, so that
    /// [`Self::digest`] need not read those bytes again.
    pub fn digesting<T>(&self, work: impl FnOnce() -> T) -> T {
        self.is_digesting.store(true, Relaxed);
        let result = work();
        self.is_digesting.store(false, Relaxed);
        result
    }

    /// Reads from a tensor, at an offset in its file.
    fn read_at(&self, entry: &Entry, offset: usize, into: &mut [u8]) -> Result<()> {
        self.files[entry.file].read_at(offset, into)?;
        if self.is_digesting.load(Relaxed) && entry.digest.get().is_none() {
            let mut running = lock(&entry.running);
            if offset - entry.bytes.start == running.as_ref().map_or(0, |it| it.bytes) {
                let running = running.get_or_insert_default();
                running.hasher.update(into);
                running.bytes += into.len();
            }
        }
        Ok(())
    }

    fn hash(&self, entry: &Entry, running: Option<Box<RunningDigest>>) -> Result<Digest> {
        let RunningDigest { mut hasher, bytes } = *running.unwrap_or_default();
        let mut buffer = vec![0; READ_BYTES.min(entry.bytes.len() - bytes)];
        for start in (entry.bytes.start + bytes..entry.bytes.end).step_by(READ_BYTES) {
            let buffer = &mut buffer[..READ_BYTES.min(entry.bytes.end - start)];
            self.files[entry.file].read_at(start, buffer)?;
            hasher.update(buffer);
        }
        Ok(Digest(hasher.digest()))
    }
}
