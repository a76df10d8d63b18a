//! Keeps compiled kernels in the user's cache folder, so that they are compiled once for each source,
//! GPU architecture and version of NVRTC.

use std::{env, fs, path::PathBuf};

use anyhow::Result;
use tpgate_base::{digest::Digest, files};

/// The last folder is the version of the files' format: an image, followed by its digest.
const FOLDER: &str = "tpgate/kernels/1";

fn path(key: &str) -> Option<PathBuf> {
    let set = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let caches = set.or_else(|| Some(env::home_dir()?.join(".cache")))?;
    Some(caches.join(FOLDER).join(Digest::of(key.as_bytes()).to_string()))
}

/// Returns the image that is stored under `key`, or else compiles and stores it. A damaged file is
/// replaced, and a cache that cannot be written costs only time.
pub fn get_or_compile(key: &str, compile: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    let Some(path) = path(key) else { return compile() };
    let seal = |image: &[u8]| Digest::of(image).0.to_le_bytes();
    if let Ok(stored) = fs::read(&path)
        && let Some((image, digest)) = stored.split_last_chunk()
        && *digest == seal(image)
    {
        return Ok(image.to_vec());
    }
    let image = compile()?;
    let _ = path.parent().map(fs::create_dir_all);
    let _ = files::write_atomic(&path, &[&image[..], &seal(&image)].concat());
    Ok(image)
}
