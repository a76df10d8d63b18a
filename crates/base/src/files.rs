//! Reads text and JSON files in the encodings that editors save, and writes files atomically.

use std::{
    fs::{self, File, Permissions},
    io::Write,
    os::unix::fs::PermissionsExt,
    path::Path,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use encoding_rs::UTF_8;
use serde::{Serialize, de::DeserializeOwned};

/// The size limit for a manifest, config, golden, template or hostfile.
pub const MAX_TEXT_BYTES: usize = 64 << 20;
/// The size limit for a prompt. It allows over a million tokens of ordinary text.
pub const MAX_PROMPT_BYTES: usize = 8 << 20;

pub const HAS_ZERO_BYTES: &str =
    "it has zero bytes, as UTF-16 without a byte-order mark does; save it as UTF-8";

pub fn read_bytes(path: &Path, limit: usize) -> Result<Vec<u8>> {
    let cannot = || format!("{}: cannot read it", path.display());
    // Only regular files are accepted. Opening a pipe could block for ever, and a pipe would not
    // give every rank the same bytes.
    let metadata = fs::metadata(path).with_context(cannot)?;
    ensure!(metadata.is_file(), "{}: not a regular file", path.display());
    ensure!(
        metadata.len() <= limit as u64,
        "{}: larger than the limit of {}",
        path.display(),
        crate::text::bytes(limit)
    );
    fs::read(path).with_context(cannot)
}

/// Decodes UTF-8, or UTF-16 after a byte-order mark, and turns every kind of line ending into `\n`.
pub fn decode(bytes: &[u8]) -> Result<String> {
    let (text, encoding, had_errors) = UTF_8.decode(bytes);
    ensure!(!text.contains('\0'), HAS_ZERO_BYTES);
    if had_errors {
        let before = text.split('\u{fffd}').next().unwrap_or_default();
        let line = before.matches('\n').count() + 1;
        let column = before.chars().rev().take_while(|&c| c != '\n').count() + 1;
        bail!("not valid {} at line {line} column {column}; save it as UTF-8", encoding.name());
    }
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

pub fn read_text(path: &Path) -> Result<String> {
    decode(&read_bytes(path, MAX_TEXT_BYTES)?).with_context(|| path.display().to_string())
}

pub fn parse_json<T: DeserializeOwned>(text: &str) -> Result<T> {
    let mut reader = serde_json::Deserializer::from_str(text);
    let value = serde_path_to_error::deserialize(&mut reader).map_err(explain)?;
    reader.end()?;
    Ok(value)
}

/// Like [`parse_json`], but refuses an object that has a key twice, since one of the two values
/// would be ignored.
pub fn parse_unambiguous_json<T: DeserializeOwned>(text: &str) -> Result<T> {
    let value = parse_json(text)?;
    parse_json::<crate::unique_keys::UniqueKeys>(text).map(|_| value)
}

pub fn from_value<T: DeserializeOwned>(value: &serde_json::Value) -> Result<T> {
    serde_path_to_error::deserialize(value).map_err(explain)
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    parse_json(&read_text(path)?).with_context(|| path.display().to_string())
}

/// Reads one of our own stored formats, in any version from 1 to `newest`.
pub fn read_versioned<T: DeserializeOwned>(path: &Path, newest: u32) -> Result<T> {
    parse_versioned(&read_text(path)?, newest).with_context(|| path.display().to_string())
}

pub fn parse_versioned<T: DeserializeOwned>(text: &str, newest: u32) -> Result<T> {
    #[derive(serde::Deserialize)]
    struct Versioned {
        schema: u32,
    }
    let Versioned { schema } = parse_json(text)?;
    ensure!(
        (1..=newest).contains(&schema),
        "`schema` is {schema} and this tpgate reads up to {newest}; upgrade it"
    );
    parse_unambiguous_json(text)
}

/// Rewords a serde error so that it names the field. For an unknown key, it suggests a known
/// key if one is near.
fn explain(error: serde_path_to_error::Error<serde_json::Error>) -> anyhow::Error {
    let (field, cause) = (error.path().to_string(), error.inner());
    let mut message = cause.to_string();
    if let Some((unknown, known)) =
        message.strip_prefix("unknown field `").and_then(|rest| rest.rsplit_once("`, expected"))
    {
        let advice = crate::text::suggest(unknown, known.split('`').skip(1).step_by(2));
        let place = match cause.line() {
            0 => String::new(),
            line => format!(" at line {line} column {}", cause.column()),
        };
        return anyhow!("unknown key `{field}`{place}; {advice}");
    }
    for name in ["usize", "u32", "u64", "f32", "f64"] {
        let words = if name.starts_with('f') { "a number" } else { "a whole number from 0" };
        message = message.replace(&format!("expected {name}"), &format!("expected {words}"));
    }
    if cause.is_syntax() || cause.is_eof() {
        message = format!("not valid JSON: {message}");
    }
    if matches!(field.as_str(), "." | "?") {
        anyhow!(message)
    } else {
        anyhow!("`{field}`: {message}")
    }
}

/// Writes and syncs a temporary file, and then renames it to `path`. A reader therefore sees the
/// whole file or none of it, even after a power failure.
pub fn write_atomic(path: &Path, bytes: &[u8]) -> Result<()> {
    write_with_mode(path, 0o666, |file| file.write_all(bytes))
}

/// Like [`write_atomic`], but only the file's owner may read it.
pub fn write_private(path: &Path, bytes: &[u8]) -> Result<()> {
    write_with_mode(path, 0o600, |file| file.write_all(bytes))
}

/// Like [`write_atomic`], for contents that `fill` writes.
pub fn write_with_mode(
    path: &Path,
    mode: u32,
    fill: impl FnOnce(&mut File) -> std::io::Result<()>,
) -> Result<()> {
    let write = || {
        // The umask narrows these permissions, as it does for any new file.
        let mut temporary = tempfile::Builder::new()
            .permissions(Permissions::from_mode(mode))
            .tempfile_in(path.parent().unwrap_or(path))?;
        fill(temporary.as_file_mut())?;
        temporary.as_file().sync_all()?;
        temporary.persist(path).map(drop).map_err(|failed| failed.error)
    };
    write().with_context(|| format!("{}: cannot write it", path.display()))
}

pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    write_atomic(path, (serde_json::to_string_pretty(value)? + "\n").as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_atomic_write_replaces_the_file_and_gives_it_the_usual_permissions() {
        let folder = tempfile::tempdir().unwrap();
        let (whole, plain) = (folder.path().join("whole"), folder.path().join("plain"));
        write_atomic(&whole, b"an older and longer text").unwrap();
        write_atomic(&whole, b"new").unwrap();
        fs::write(&plain, b"new").unwrap();
        let seen = |path| (fs::read(path).unwrap(), fs::metadata(path).unwrap().permissions());
        assert_eq!(seen(&whole), seen(&plain));
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
    }
}
