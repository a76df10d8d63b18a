//! Decides when a window closes.
//!
//! Every window passes over the reference's weights again, so there should be few. Every byte that a
//! window buffers is newly allocated, so they should be small. A run is therefore divided into as
//! few windows as the memory budget allows, and those are made about equal in size. The exception is
//! a run whose reference has its weights loaded, since arithmetic then sets the cost of a pass.

use tpgate_evidence::ChunkSchedule;

const MAX_WINDOW_TOKENS: usize = 1024;
/// A short window closes once it has this many bytes, and enough tokens. The next one reuses its
/// buffers while they are still in the processor's last cache.
const SHORT_WINDOW_BYTES: usize = 8 << 20;
const SHORT_PREFILL_TOKENS: usize = 64;
/// A generated token also buffers two rows as wide as the vocabulary, so fewer of them are held.
const SHORT_DECODE_TOKENS: usize = 16;

/// The policy uses only values that the ranks have agreed on, so all ranks close their windows at
/// the same step.
#[derive(Clone, Copy)]
pub struct WindowPolicy {
    pub schedule: ChunkSchedule,
    /// One past the last position that the run can reach.
    pub end: usize,
    /// The bytes that are buffered for each token at the embedding and in the layers.
    pub token_bytes: usize,
    /// The bytes that are buffered for each token at the LM head.
    pub head_bytes: usize,
    pub budget: usize,
    pub short_in_prefill: bool,
    pub short_in_decode: bool,
}

impl WindowPolicy {
    fn bytes(&self, start: usize, end: usize) -> usize {
        let head_tokens = end.saturating_sub(start.max(self.schedule.prompt.saturating_sub(1)));
        let layers = end.saturating_sub(start).saturating_mul(self.token_bytes);
        layers.saturating_add(head_tokens.saturating_mul(self.head_bytes))
    }

    /// Whether the window that began at `start` should close before the step that begins at `next`.
    pub fn closes(&self, start: usize, next: usize) -> bool {
        let (buffered, remaining) = (self.bytes(start, next), self.bytes(start, self.end));
        let with_next = self.bytes(start, self.schedule.step(next).end);
        let even_size = remaining / remaining.div_ceil(self.budget).max(1);
        let has_enough_tokens = if next < self.schedule.prompt {
            self.short_in_prefill && next - start >= SHORT_PREFILL_TOKENS
        } else {
            self.short_in_decode && next - start.max(self.schedule.prompt) >= SHORT_DECODE_TOKENS
        };
        (has_enough_tokens && buffered >= SHORT_WINDOW_BYTES)
            || next - start >= MAX_WINDOW_TOKENS
            || with_next > self.budget
            || buffered >= even_size
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn window_policy(prompt: usize, chunk: usize, new: usize, budget: usize) -> WindowPolicy {
        let schedule = ChunkSchedule { prompt, chunk };
        WindowPolicy {
            schedule,
            end: prompt + new - 1,
            token_bytes: 10,
            head_bytes: 30,
            budget,
            short_in_prefill: false,
            short_in_decode: false,
        }
    }

    fn windows(window_policy: WindowPolicy) -> Vec<std::ops::Range<usize>> {
        let mut edges = vec![0];
        for step in window_policy.schedule.steps(window_policy.end).skip(1) {
            if window_policy.closes(edges[edges.len() - 1], step.start) {
                edges.push(step.start);
            }
        }
        edges.push(window_policy.end);
        edges.windows(2).map(|pair| pair[0]..pair[1]).collect()
    }

    #[test]
    fn a_run_that_fits_has_one_window_and_one_that_nearly_fits_has_two_halves() {
        assert_eq!(windows(window_policy(512, 64, 16, 5750)).len(), 1);
        assert_eq!(windows(window_policy(512, 64, 16, 5749)), [0..320, 320..527]);
        assert_eq!(windows(window_policy(2100, 64, 1, 1 << 30)), [0..1024, 1024..2048, 2048..2100]);
    }

    #[test]
    fn each_phase_has_short_windows_only_if_they_are_asked_for() {
        let long = WindowPolicy { token_bytes: 1 << 20, ..window_policy(150, 32, 200, 1 << 30) };
        assert_eq!(windows(long).len(), 1);
        let short = WindowPolicy { short_in_prefill: true, ..long };
        assert_eq!(windows(short), [0..64, 64..128, 128..349]);
        let both = windows(WindowPolicy { short_in_decode: true, end: 200, ..short });
        assert_eq!(both, [0..64, 64..128, 128..166, 166..182, 182..198, 198..200]);
    }

    proptest! {
        #![proptest_config(tpgate_testing::seeded())]
        #[test]
        fn only_a_window_of_one_step_may_exceed_the_budget(
            prompt in 1..900usize, chunk in 1..200usize, new in 1..90usize, budget in 1..9000usize,
        ) {
            let window_policy = window_policy(prompt, chunk, new, budget);
            for window in windows(window_policy) {
                let single = window_policy.schedule.step(window.start) == window;
                prop_assert!(single || window_policy.bytes(window.start, window.end) <= budget);
            }
        }
    }
}
