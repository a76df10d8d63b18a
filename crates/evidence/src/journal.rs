//! Reads a rank's journal. Each line is one JSON record, and the last line is a checksum of the
//! others, called the seal.

use std::{
    fs::File,
    io::{BufRead, BufReader, Read},
    path::Path,
};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use tpgate_base::{digest::Digest, ids::Rank};

use crate::{Event, SCHEMA, older};

pub(crate) const NO_SEAL: &str = "it has no seal, so it was cut short";
const MAX_LINE_BYTES: u64 = 256 << 20;
/// Only lines this short are tried as a seal, so that large records are not parsed twice.
const MAX_SEAL_BYTES: usize = 256;

/// The last line of a journal, which is a digest of all the lines before it. A journal that was
/// truncated or edited does not match its seal.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Seal {
    sealed: Digest,
}

impl Seal {
    pub(crate) fn add(&mut self, line: &[u8]) {
        self.sealed = self.sealed.then(Digest::of(line.trim_ascii()).0);
    }
}

/// Passes each record of a journal to `each`, and returns whether it has a seal. Without one, its
/// last line may be torn. Every command reads journals through this function. An error means that
/// the file cannot be trusted.
pub(crate) fn read_records_so_far(
    text: impl Read,
    mut each: impl FnMut(&str) -> Result<()>,
) -> Result<bool> {
    let mut reader = BufReader::new(text);
    let (mut line, mut expected, mut found) = (Vec::new(), Seal::default(), None);
    for number in 1usize.. {
        line.clear();
        if reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? == 0 {
            break;
        }
        let is_torn = !line.ends_with(b"\n") && (line.len() as u64) < MAX_LINE_BYTES;
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii();
        if line.is_empty() {
            continue;
        }
        ensure!(found.is_none(), "line {number} comes after its seal");
        if line.len() <= MAX_SEAL_BYTES {
            found = serde_json::from_slice::<Seal>(line).ok();
        }
        if found.is_none() {
            if is_torn {
                break;
            }
            ensure!(!line.starts_with(br#"{"sealed""#), "its seal is torn");
            expected.add(line);
            let mut take = || each(str::from_utf8(line)?);
            take().with_context(|| format!("line {number} is broken"))?;
        }
    }
    ensure!(found.is_none_or(|found| found == expected), "it was changed after the run");
    Ok(found.is_some())
}

pub struct Journal {
    /// The rank that the file is named for.
    pub rank: Rank,
    pub events: Vec<Event>,
    /// Why the file cannot be trusted, if it is unreadable, truncated or edited.
    pub damage: Option<String>,
}

impl Journal {
    /// A damaged file gives the events that come before the damage.
    pub(crate) fn read(path: &Path, rank: Rank, version: u32) -> Self {
        let (mut events, mut order, mut setup) = (Vec::new(), Digest::default(), None);
        let each = |line: &str| {
            let event = match version < SCHEMA {
                true => older::convert(line, version, setup.as_ref())?,
                false => serde_json::from_str(line)?,
            };
            if let Event::Model(model) = &event {
                setup = Some(model.setup.clone());
            }
            order = event.add_to_order(order);
            events.push(event);
            Ok(())
        };
        let read =
            File::open(path).map_err(Into::into).and_then(|file| read_records_so_far(file, each));
        let read = read.and_then(|is_sealed| match events.last() {
            _ if !is_sealed => bail!(NO_SEAL),
            Some(Event::Done { order: Some(sent) }) if *sent != order => {
                bail!("a record is missing, doubled or out of place")
            }
            _ => Ok(()),
        });
        Self { rank, events, damage: read.err().map(|error| format!("{error:#}")) }
    }
}
