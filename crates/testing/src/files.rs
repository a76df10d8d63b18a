//! Files for tests: those in the repository, and those that a test writes or damages.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use serde_json::{Value, json};
use tpgate_base::digest::Digest;

/// A path from the root of the repository.
pub fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

/// The entries of a folder, in order of name. An empty folder fails, so a loop over them runs.
pub fn list(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()).collect();
    assert!(!paths.is_empty(), "{} is empty", folder.display());
    paths.sort();
    paths
}

/// One folder for each release, with the files that it wrote.
pub fn stored_releases() -> Vec<PathBuf> {
    list(&in_repository("tests/stored"))
}

/// Copies a folder that holds only files.
pub fn copy_folder(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for file in list(from) {
        fs::copy(&file, to.join(file.file_name().unwrap())).unwrap();
    }
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// Writes indented JSON, and makes the file's folder if it is missing.
pub fn write_json(path: &Path, value: &Value) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, format!("{value:#}")).unwrap();
}

/// The text of a journal that has these records and their seal.
pub fn sealed(records: &[Value]) -> String {
    let line = |record: &Value| Digest::of(record.to_string().as_bytes()).0;
    let seal = json!({"sealed": records.iter().map(line).fold(Digest(0), Digest::then)});
    records.iter().chain([&seal]).map(|it| format!("{it}\n")).collect()
}

/// Edits each record of a journal, and seals it again.
pub fn edit_journal(path: &Path, edit: impl Fn(&mut Value)) {
    let text = fs::read_to_string(path).unwrap();
    let mut records: Vec<Value> =
        text.lines().map(|it| serde_json::from_str(it).unwrap()).collect();
    records.retain(|record| record.get("sealed").is_none());
    records.iter_mut().for_each(edit);
    fs::write(path, sealed(&records)).unwrap();
}

/// The object `base`, with each key of `changes` added or replaced.
pub fn merged(mut base: Value, changes: &Value) -> Value {
    base.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    base
}

/// Cuts a file short, or pads it with zeros that take no room on disk.
pub fn resize(path: &Path, bytes: u64) {
    File::options().write(true).open(path).unwrap().set_len(bytes).unwrap();
}

/// UTF-16 as Windows writes it: little-endian, after a byte-order mark.
pub fn utf16(text: &str) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
}

/// Big-endian UTF-16, after a byte-order mark.
pub fn utf16_big_endian(text: &str) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_be_bytes).collect()
}

pub fn utf8_with_mark(text: &str) -> Vec<u8> {
    format!("\u{feff}{text}").into_bytes()
}

pub fn latin1(text: &str) -> Vec<u8> {
    text.chars().map(|letter| u8::try_from(letter).unwrap()).collect()
}

/// Turns a file's text into the bytes that are saved.
pub type Encoder = fn(&str) -> Vec<u8>;

/// The ways in which editors and shells save a text file without changing what it says.
pub const WAYS_TO_SAVE: [(&str, Encoder); 5] = [
    ("byte-order mark", utf8_with_mark),
    ("CRLF", |text| text.replace('\n', "\r\n").into_bytes()),
    ("UTF-16", |text| utf16(&text.replace('\n', "\r\n"))),
    ("UTF-16 big-endian", utf16_big_endian),
    // Only JSON gets them, because a template would print them.
    ("blank lines", |text| match serde_json::from_str::<Value>(text) {
        Ok(_) => format!("\n\n{text}\n\n").into_bytes(),
        Err(_) => text.into(),
    }),
];

pub fn save_again(path: &Path, encode: Encoder) {
    fs::write(path, encode(&fs::read_to_string(path).unwrap())).unwrap();
}
