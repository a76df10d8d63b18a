//! The file that `tpgate pack` writes. It is a gzipped tar archive without folders, whose first entry
//! lists the others with their sizes and digests.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufReader, BufWriter, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use flate2::{Compression, bufread::MultiGzDecoder, write::GzEncoder};
use serde::{Deserialize, Serialize};
use tpgate_base::{digest::Digest, files, text};
use tpgate_checkpoint::Excerpt;

use crate::recording::PackedRecording;

/// Version 1 is the same, but is never of a recording.
const SCHEMA: u32 = 2;
const LIST: &str = "pack.json";
/// The entry that has the bytes of the checkpoint's excerpt.
pub const WEIGHTS: &str = "weights.bin";
/// The most that a pack may hold. One layer of the largest models is a fifth of it.
const MAX_BYTES: u64 = 64 << 30;
const MAX_FILES: usize = 1 << 16;
/// The most that may follow the last entry. tar ends with blocks of zeros.
const MAX_PADDING: u64 = 1 << 20;

#[derive(PartialEq, Serialize, Deserialize)]
struct Listed {
    bytes: u64,
    digest: Digest,
}

/// What a pack is of.
#[derive(Serialize, Deserialize)]
pub struct Contents {
    pub case: Option<String>,
    /// It is `None` if the run captured nothing that could be computed again.
    pub checkpoint: Option<Excerpt>,
    /// It is there if the pack is of another engine's recording.
    pub recording: Option<PackedRecording>,
}

#[derive(Serialize, Deserialize)]
struct List {
    schema: u32,
    files: BTreeMap<String, Listed>,
    contents: Contents,
}

impl Listed {
    fn of(path: &Path) -> Result<Self> {
        let read = || {
            let file = File::open(path)?;
            io::Result::Ok(Self { bytes: file.metadata()?.len(), digest: Digest::of_reader(file)? })
        };
        read().with_context(|| format!("{}: cannot read it", path.display()))
    }
}

impl List {
    fn check_limits(&self) -> Result<()> {
        let bytes = self.files.values().fold(0, |sum: u64, file| sum.saturating_add(file.bytes));
        ensure!(
            bytes <= MAX_BYTES && self.files.len() <= MAX_FILES,
            "its {} files have {}, and the limits are {MAX_FILES} files and {}",
            self.files.len(),
            text::bytes(bytes as usize),
            text::bytes(MAX_BYTES as usize)
        );
        let is_plain = |name: &str| Path::new(name).file_name().is_some_and(|last| last == name);
        if let Some(name) = self.files.keys().find(|name| !is_plain(name) || *name == LIST) {
            bail!("{LIST} lists {name:?}, which is not a file's own name");
        }
        Ok(())
    }
}

/// Packs each file under the name that it is given. The pack appears whole or not at all. Returns
/// the line that says so.
pub fn write(to: &Path, paths: &BTreeMap<String, PathBuf>, contents: Contents) -> Result<String> {
    let files = paths.iter().map(|(name, path)| Ok((name.clone(), Listed::of(path)?)));
    let list = List { schema: SCHEMA, files: files.collect::<Result<_>>()?, contents };
    list.check_limits().with_context(|| to.display().to_string())?;
    let json = serde_json::to_vec_pretty(&list)?;
    // A recording's tensors are as private as the requests that they come from.
    let mode = if list.contents.recording.is_some() { 0o600 } else { 0o666 };
    files::write_with_mode(to, mode, |file| {
        let mut tar = tar::Builder::new(GzEncoder::new(BufWriter::new(file), Compression::new(2)));
        let mut add = |name: &str, bytes: u64, from: &mut dyn Read| {
            let mut header = tar::Header::new_gnu();
            header.set_size(bytes);
            header.set_mode(mode & 0o644);
            tar.append_data(&mut header, name, from.take(bytes))
        };
        add(LIST, json.len() as u64, &mut &json[..])?;
        for (name, listed) in &list.files {
            add(name, listed.bytes, &mut File::open(&paths[name])?)?;
        }
        io::Write::flush(&mut tar.into_inner()?.finish()?)
    })?;
    let size = text::bytes(to.metadata()?.len() as usize);
    Ok(format!("wrote {}, {size}", text::printable(&to.to_string_lossy())))
}

/// Writes the pack's files into `folder`, which must be empty. Only the plain names that the list has
/// are ever opened, so nothing is written anywhere else.
pub fn unpack(pack: &Path, folder: &Path) -> Result<Contents> {
    let mut tar = tar::Archive::new(MultiGzDecoder::new(BufReader::new(File::open(pack)?)));
    let (mut list, mut unpacked) = (None::<List>, 0);
    let mut long_name = None;
    // Raw entries keep the library from reading an extended header of any size into memory.
    for entry in tar.entries()?.raw(true) {
        let mut entry = entry?;
        let (kind, bytes) = (entry.header().entry_type(), entry.size());
        if kind.is_gnu_longname() && long_name.is_none() && bytes <= 256 {
            long_name = Some(io::read_to_string(&mut entry)?.trim_end_matches('\0').to_owned());
            continue;
        }
        let name = long_name.take().unwrap_or(String::from_utf8_lossy(&entry.path_bytes()).into());
        ensure!(kind.is_file(), "its entry {name:?} is not a regular file");
        let listed = match &list {
            None if name == LIST && bytes <= files::MAX_TEXT_BYTES as u64 => {
                let read: List =
                    files::parse_versioned(&io::read_to_string(entry)?, SCHEMA).context(LIST)?;
                list.insert(read).check_limits()?;
                continue;
            }
            None => bail!("it does not begin with {LIST}"),
            Some(list) => {
                list.files.get(&name).with_context(|| format!("{LIST} does not list {name:?}"))?
            }
        };
        ensure!(bytes == listed.bytes, "{name:?} has {bytes} bytes, and not {}", listed.bytes);
        let path = folder.join(&name);
        let copied = File::create_new(&path).and_then(|mut file| io::copy(&mut entry, &mut file));
        copied.with_context(|| format!("{name:?} cannot be unpacked"))?;
        ensure!(
            Listed::of(&path)? == *listed,
            "{name:?} does not have the digest that {LIST} gives"
        );
        unpacked += 1;
    }
    // gzip's own checksum is at the very end.
    let rest = io::copy(&mut tar.into_inner().take(MAX_PADDING), &mut io::sink())?;
    ensure!(rest < MAX_PADDING, "it goes on after its last file");
    let list = list.with_context(|| format!("it has no {LIST}"))?;
    if unpacked < list.files.len() {
        let absent = list.files.keys().find(|name| !folder.join(name).exists());
        bail!("it lacks {:?}", absent.map_or("", |name| name));
    }
    Ok(list.contents)
}
