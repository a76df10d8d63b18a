//! Keeps what is slow to compute in the user's cache folder. A damaged file counts as absent, and a
//! cache that cannot be written costs only time.

use std::{env, fs, path::PathBuf};

use crate::{digest::Digest, files};

/// A folder under `tpgate` in the user's cache. Its name must end in the version of what it holds.
/// Each file has its bytes, and then their digest.
pub struct Cache(pub &'static str);

fn seal(bytes: &[u8]) -> [u8; 8] {
    Digest::of(bytes).0.to_le_bytes()
}

impl Cache {
    fn path(&self, key: Digest) -> Option<PathBuf> {
        let set = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|it| it.is_absolute());
        let caches = set.or_else(|| Some(env::home_dir()?.join(".cache")))?;
        Some(caches.join("tpgate").join(self.0).join(key.to_string()))
    }

    pub fn get(&self, key: Digest) -> Option<Vec<u8>> {
        let stored = fs::read(self.path(key)?).ok()?;
        let (bytes, digest) = stored.split_last_chunk()?;
        (*digest == seal(bytes)).then(|| bytes.to_vec())
    }

    pub fn put(&self, key: Digest, bytes: &[u8]) {
        let Some(path) = self.path(key) else { return };
        let _ = path.parent().map(fs::create_dir_all);
        let _ = files::write_atomic(&path, &[bytes, &seal(bytes)].concat());
    }
}
