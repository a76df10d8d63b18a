//! Begins to load a local checkpoint while MPI starts, which is mostly spent waiting.
//!
//! MPI changes the environment meanwhile, so nothing here may read that.

use std::{
    backtrace::Backtrace,
    fs,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use tpgate_base::launch::launched;
use tpgate_checkpoint::{Source, Tokenizer};
use tpgate_manifest::options::Options;

use crate::suite::{self, TokenizerCache};

/// At most this much memory is made ready for a rank's shard.
const MOST_BYTES: usize = 512 << 20;
const PAGE_BYTES: usize = 4096;

fn shard_bytes(folder: &Path) -> usize {
    let files = fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path());
    let tensors = files.filter(|it| it.extension().is_some_and(|it| it == "safetensors"));
    let bytes: u64 = tensors.filter_map(|it| Some(it.metadata().ok()?.len())).sum();
    bytes as usize / launched().map_or(1, |it| it.world.max(1))
}

/// Runs `start` on this thread. Another parses the first model's tokenizer, and then has the kernel
/// map the pages that the shard will be read into. An error shows when the model is really opened.
pub fn while_loading<T>(
    manifests: &[PathBuf],
    options: &Options,
    start: impl FnOnce() -> T,
) -> (T, TokenizerCache) {
    let model = suite::first_model(manifests, options).map(PathBuf::from);
    let Some(folder) = model.filter(|it| it.is_dir()) else {
        return (start(), TokenizerCache::default());
    };
    let mut memory = Vec::<u8>::with_capacity(shard_bytes(&folder).min(MOST_BYTES));
    tpgate_numerics::heap::advise_huge_pages();
    // The first error would otherwise look up whether backtraces are wanted.
    let _ = Backtrace::capture();
    let (source, has_started) = (Source::Folder(folder), AtomicBool::new(false));
    thread::scope(|scope| {
        let loading = scope.spawn(|| {
            let tokenizer = Tokenizer::open_or_empty(&source).ok();
            let pages = memory.spare_capacity_mut().iter_mut().step_by(PAGE_BYTES);
            pages.take_while(|_| !has_started.load(Relaxed)).for_each(|it| _ = it.write(0));
            tokenizer
        });
        let started = start();
        has_started.store(true, Relaxed);
        let tokenizer = loading.join().ok().flatten();
        (started, tokenizer.map(|it| TokenizerCache::of(&source, it)).unwrap_or_default())
    })
}
