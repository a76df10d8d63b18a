//! Checks a download against its ETag, which the hub makes from a hash of the file.

use std::{fs::File, io, os::unix::fs::FileExt};

use ring::digest::{Algorithm, Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

fn hash(algorithm: &'static Algorithm, prefix: &str, file: &File) -> io::Result<String> {
    let (mut context, mut buffer, mut offset) = (Context::new(algorithm), vec![0; 1 << 18], 0);
    context.update(prefix.as_bytes());
    while let count @ 1.. = file.read_at(&mut buffer, offset)? {
        context.update(&buffer[..count]);
        offset += count as u64;
    }
    Ok(context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}

/// Whether the file has the hash that the ETag gives. A mirror's ETag that is not in the form of a
/// hash says nothing, so any file matches it.
pub fn matches(file: &File, etag: &str) -> io::Result<bool> {
    let is =
        |algorithm, prefix| hash(algorithm, prefix, file).map(|it| it.eq_ignore_ascii_case(etag));
    match etag.len() {
        _ if !etag.chars().all(|c| c.is_ascii_hexdigit()) => Ok(true),
        // Large files have their SHA-256.
        64 => is(&SHA256, ""),
        // Small files have git's object id, or on some mirrors their plain SHA-1.
        40 => {
            let git_header = format!("blob {}\0", file.metadata()?.len());
            Ok(is(&SHA1_FOR_LEGACY_USE_ONLY, &git_header)? || is(&SHA1_FOR_LEGACY_USE_ONLY, "")?)
        }
        _ => Ok(true),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_file_matches_its_own_hashes_and_no_other_file_does() {
        let file = |bytes: &[u8]| {
            let mut file = tempfile::tempfile().unwrap();
            file.write_all(bytes).unwrap();
            file
        };
        // These are what `git hash-object`, `sha1sum` and `sha256sum` print for the three bytes.
        for etag in [
            "f2ba8f84ab5c1bce84a7b441cb1959cfc7093b7f",
            "a9993e364706816aba3e25717850c26c9cd0d89d",
            "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad",
        ] {
            assert!(matches(&file(b"abc"), etag).unwrap(), "{etag}");
            assert!(!matches(&file(b"abd"), etag).unwrap(), "{etag}");
        }
        assert!(matches(&file(b"abc"), "version-7").unwrap());
    }
}
