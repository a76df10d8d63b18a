//! Tunes the memory allocator, and provides buffers that are aligned to cache lines.
//!
//! The page fault on newly mapped memory costs more than most of the arithmetic that is then done
//! in it, especially in a virtual machine. So glibc is told to allocate from its heap instead of
//! with `mmap`, and to keep freed memory for the next tensor.

use std::ops::{Deref, DerefMut};

#[cfg(target_env = "gnu")]
pub use glibc::{advise_huge_pages, tune};

const CACHE_LINE_BYTES: usize = 64;

#[cfg(target_env = "gnu")]
mod glibc {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use nix::libc;

    const HUGE_PAGE: usize = 2 << 20;
    /// The address at which the heap ended when it was last checked. It is `usize::MAX` until
    /// `tune` has run.
    static LAST_HEAP_END: AtomicUsize = AtomicUsize::new(usize::MAX);

    fn heap_end() -> usize {
        // SAFETY: with no increment, this only reads.
        unsafe { libc::sbrk(0) as usize }
    }

    /// Configures glibc's allocator as described above. Call it before any thread starts.
    pub fn tune() {
        let settings =
            [(libc::M_MMAP_MAX, 0), (libc::M_TOP_PAD, 32 << 20), (libc::M_TRIM_THRESHOLD, 1 << 30)];
        for (setting, value) in settings {
            // SAFETY: it takes plain numbers, and only changes where later blocks come from.
            unsafe { libc::mallopt(setting, value) };
        }
        LAST_HEAP_END.store(heap_end(), Relaxed);
    }

    /// Asks Linux to use huge pages for the part of the heap that was added since the last call. If
    /// Linux refuses, the only cost is speed.
    pub fn advise_huge_pages() {
        let (before, now) = (LAST_HEAP_END.load(Relaxed), heap_end());
        if before != usize::MAX && LAST_HEAP_END.swap(now, Relaxed) < now {
            let first = before / HUGE_PAGE * HUGE_PAGE;
            // SAFETY: this advice changes no contents, and the kernel skips what is not mapped.
            unsafe { libc::madvise(first as *mut _, now - first, libc::MADV_HUGEPAGE) };
        }
    }
}

#[cfg(not(target_env = "gnu"))]
pub fn tune() {}
#[cfg(not(target_env = "gnu"))]
pub fn advise_huge_pages() {}

/// A buffer of 32-bit words that starts on a cache line, so that no vector load spans two lines.
#[derive(Debug)]
pub struct AlignedWords {
    buffer: Vec<u32>,
    start: usize,
}

impl AlignedWords {
    pub fn zeros(count: usize) -> Self {
        let mut buffer = vec![0u32; count + CACHE_LINE_BYTES / 4];
        advise_huge_pages();
        let start = buffer.as_ptr().addr().wrapping_neg() % CACHE_LINE_BYTES / 4;
        buffer.truncate(start + count);
        Self { buffer, start }
    }
}

impl Clone for AlignedWords {
    fn clone(&self) -> Self {
        let mut copy = Self::zeros(self.len());
        copy.copy_from_slice(self);
        copy
    }
}

impl Deref for AlignedWords {
    type Target = [u32];

    fn deref(&self) -> &[u32] {
        &self.buffer[self.start..]
    }
}

impl DerefMut for AlignedWords {
    fn deref_mut(&mut self) -> &mut [u32] {
        &mut self.buffer[self.start..]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_and_their_copies_start_on_a_cache_line() {
        for count in 1..100 {
            let mut words = AlignedWords::zeros(count);
            words[count - 1] = 7;
            let copy = words.clone();
            assert_eq!((copy.len(), &copy[..]), (count, &words[..]));
            assert_eq!([&words, &copy].map(|it| it.as_ptr().addr() % CACHE_LINE_BYTES), [0, 0]);
        }
    }
}
