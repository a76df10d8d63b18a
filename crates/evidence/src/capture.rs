//! Writes and reads the safetensors files in which a failed run saves tensors for `tpgate replay`.

use std::{
    collections::{BTreeMap, HashMap},
    path::Path,
};

use anyhow::{Context, Result, bail, ensure};
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde::{Deserialize, Serialize};
use tpgate_base::{
    ids::{Rank, Site},
    text::word,
};
use tpgate_numerics::Values;

/// The format version of a capture.
pub const SCHEMA: u32 = 1;

/// The run, site and token position at which the tensors were captured.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CapturePoint {
    pub schema: u32,
    pub run: usize,
    pub site: Site,
    /// The position of the first row of each tensor in the file.
    pub start: usize,
}

/// A row-major matrix with `cols` columns.
pub struct Table {
    pub cols: usize,
    pub values: Values,
}

pub struct Capture {
    pub place: CapturePoint,
    pub tables: BTreeMap<String, Table>,
}

/// The name of the file that holds a rank's `partial` and `result`. Without a rank, it is the name
/// of the file that holds the site's `input`.
pub fn file_name(case: &str, rank: Option<Rank>) -> String {
    let part = rank.map_or_else(|| "input".to_owned(), |rank| format!("rank-{rank}"));
    format!("{}.{part}.safetensors", word(case))
}

pub fn encode(tables: &[(&str, &Table)], place: Option<&CapturePoint>) -> Result<Vec<u8>> {
    let mut views = Vec::new();
    for (name, table) in tables {
        let (dtype, bytes) = match &table.values {
            Values::Real(values) => (Dtype::F32, bytemuck::cast_slice(values)),
            Values::Fixed(values) => (Dtype::I64, bytemuck::cast_slice(values)),
        };
        let shape = vec![table.values.len() / table.cols, table.cols];
        views.push((*name, TensorView::new(dtype, shape, bytes)?));
    }
    let place = place.map(serde_json::to_string).transpose()?;
    let metadata = place.map(|place| HashMap::from([("tpgate".to_owned(), place)]));
    Ok(safetensors::serialize(views, metadata)?)
}

fn numbers<T, const N: usize>(bytes: &[u8], decode: impl Fn([u8; N]) -> T) -> Vec<T> {
    bytes.as_chunks().0.iter().copied().map(decode).collect()
}

impl Capture {
    /// Returns `None` if the run saved no such file.
    pub fn read(path: &Path) -> Result<Option<Self>> {
        if !path.exists() {
            return Ok(None);
        }
        let bytes = tpgate_base::files::read_bytes(path, 64 << 30)?;
        let broken = || format!("{}: a broken capture", path.display());
        Self::decode(&bytes).map(Some).with_context(broken)
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        let (_, header) = SafeTensors::read_metadata(bytes)?;
        let metadata = header.metadata().as_ref().and_then(|entries| entries.get("tpgate"));
        let metadata = metadata.context("it has no `tpgate` metadata")?;
        let place: CapturePoint = tpgate_base::files::parse_json(metadata)?;
        ensure!(place.schema == SCHEMA, "`schema` is {}; upgrade tpgate", place.schema);
        let mut tables = BTreeMap::new();
        for (name, view) in SafeTensors::deserialize(bytes)?.iter() {
            let values = match view.dtype() {
                Dtype::I64 => Values::Fixed(numbers(view.data(), i64::from_le_bytes)),
                Dtype::F32 => Values::Real(numbers(view.data(), f32::from_le_bytes)),
                other => bail!("`{name}` is {other}, and not F32 or I64"),
            };
            let cols =
                view.shape().last().copied().filter(|&cols| cols > 0).context("an empty tensor")?;
            tables.insert(name.to_owned(), Table { cols, values });
        }
        Ok(Self { place, tables })
    }

    pub fn table(&self, name: &str) -> Result<&Table> {
        self.tables.get(name).with_context(|| format!("a capture lacks `{name}`"))
    }
}
