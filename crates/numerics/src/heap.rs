//! How this process takes memory from the system.
//!
//! Touching a fresh page costs more than most of what is then done with it, above all in a virtual
//! machine. So everything lives in one compact heap, which keeps what is freed for the next tensor.

use std::ops::{Deref, DerefMut};

use glibc::advise;
pub use glibc::tune;

const LINE_BYTES: usize = 64;

#[cfg(target_env = "gnu")]
mod glibc {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use nix::libc;

    const HUGE_PAGE: usize = 2 << 20;
    /// Where the heap ended when it was last looked at.
    static END: AtomicUsize = AtomicUsize::new(usize::MAX);

    fn end() -> usize {
        // SAFETY: with no increment, this only reads.
        unsafe { libc::sbrk(0) as usize }
    }

    /// Call it before any thread starts.
    pub fn tune() {
        let settings =
            [(libc::M_MMAP_MAX, 0), (libc::M_TOP_PAD, 32 << 20), (libc::M_TRIM_THRESHOLD, 1 << 30)];
        for (setting, value) in settings {
            // SAFETY: it takes plain numbers, and only changes where later blocks come from.
            unsafe { libc::mallopt(setting, value) };
        }
        END.store(end(), Relaxed);
    }

    /// Asks for huge pages in what the heap has gained. A refusal only costs speed.
    pub fn advise() {
        let (before, now) = (END.load(Relaxed), end());
        if before != usize::MAX && END.swap(now, Relaxed) < now {
            let first = before / HUGE_PAGE * HUGE_PAGE;
            // SAFETY: this advice changes no contents, and the kernel skips what is not mapped.
            unsafe { libc::madvise(first as *mut _, now - first, libc::MADV_HUGEPAGE) };
        }
    }
}

#[cfg(target_env = "gnu")]
#[cfg(target_env = "gnu")]
#[cfg(not(target_env = "gnu"))]
pub fn tune() {}
#[cfg(not(target_env = "gnu"))]
fn advise() {}

/// Words that start on a cache line, so that no vector load straddles two.
#[derive(Debug)]
pub struct Words {
    all: Vec<u32>,
    start: usize,
}

impl Words {
    pub fn zeros(count: usize) -> Self {
        let mut all = vec![0u32; count + LINE_BYTES / 4];
        advise();
        let start = all.as_ptr().addr().wrapping_neg() % LINE_BYTES / 4;
        all.truncate(start + count);
        Self { all, start }
    }
}

impl Clone for Words {
    fn clone(&self) -> Self {
        let mut copy = Self::zeros(self.len());
        copy.copy_from_slice(self);
        copy
    }
}

impl Deref for Words {
    type Target = [u32];

    fn deref(&self) -> &[u32] {
        &self.all[self.start..]
    }
}

impl DerefMut for Words {
    fn deref_mut(&mut self) -> &mut [u32] {
        &mut self.all[self.start..]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_and_their_copies_start_on_a_cache_line() {
        for count in 1..100 {
            let mut words = Words::zeros(count);
            words[count - 1] = 7;
            let copy = words.clone();
            assert_eq!((copy.len(), &copy[..]), (count, &words[..]));
            assert_eq!([&words, &copy].map(|it| it.as_ptr().addr() % LINE_BYTES), [0, 0]);
        }
    }
}
