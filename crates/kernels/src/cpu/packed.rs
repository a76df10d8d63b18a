//! Packs a weight matrix into the panels that [`super::product`] multiplies, and reads rows and
//! digests back from them.

use tpgate_numerics::{
    heap::AlignedWords,
    precision::Precision,
    weight::{Weight, column_key, fold_word},
};

use super::{
    InstructionSet, Path,
    product::{Element, PANEL},
};

pub struct Packed {
    pub rows: usize,
    pub cols: usize,
    pub precision: Precision,
    words: AlignedWords,
}

/// Runs `$body` with `$element` as the type of a matrix's elements.
macro_rules! with_element {
    ($packed:expr, $element:ident => $body:expr) => {
        match $packed.precision {
            Precision::Fp32 => {
                type $element = f32;
                $body
            }
            Precision::Fp16 => {
                type $element = half::f16;
                $body
            }
            Precision::Bf16 if $packed.paired() => {
                type $element = super::product::Bf16Pair;
                $body
            }
            Precision::Bf16 => {
                type $element = half::bf16;
                $body
            }
        }
    };
}
pub(super) use with_element;

/// Transposes each group of 16 rows into a panel, in place, applying `prepare` to every element.
fn pack<T: bytemuck::Pod>(path: Path, elements: &mut [T], cols: usize, prepare: impl Fn(T) -> T) {
    let mut rows = Vec::with_capacity(PANEL * cols);
    for panel in elements.chunks_exact_mut(PANEL * cols) {
        rows.clear();
        path.run(
            #[inline(always)]
            || rows.extend(panel.iter().map(|&element| prepare(element))),
        );
        let cols_done = match path.0 {
            InstructionSet::Portable => 0,
            // SAFETY: a `Path` only exists for features that this processor has.
            #[cfg(target_arch = "x86_64")]
            _ => unsafe { super::avx2::transpose(&rows, panel) },
            #[cfg(not(target_arch = "x86_64"))]
            _ => 0,
        };
        for col in cols_done..cols {
            (0..PANEL).for_each(|row| panel[col * PANEL + row] = rows[row * cols + col]);
        }
    }
}

impl Packed {
    pub fn new(path: Path, weight: Weight) -> Self {
        let (rows, cols, precision) = (weight.rows, weight.cols, weight.precision);
        let mut packed = Self { rows, cols, precision, words: weight.into_padded_words() };
        match precision {
            Precision::Fp32 => pack(path, &mut packed.words, cols, |word| word),
            _ if packed.paired() => {
                pack(path, &mut packed.words, cols / 2, |word| word.rotate_left(16))
            }
            _ => pack::<u16>(path, bytemuck::cast_slice_mut(&mut packed.words), cols, |half| half),
        }
        packed
    }

    /// Whether each word holds two neighbouring bf16 columns, as a `Bf16Pair`.
    pub fn paired(&self) -> bool {
        self.precision == Precision::Bf16 && self.cols.is_multiple_of(2)
    }

    pub fn panel<E: bytemuck::Pod>(&self, panel: usize) -> &[E] {
        bytemuck::cast_slice(&self.words[panel * PANEL * self.cols * self.precision.bytes() / 4..])
    }

    pub fn read_row(&self, row: usize, out: &mut [f32]) {
        with_element!(self, E => {
            let elements = self.panel::<E>(row / PANEL)[row % PANEL..].iter().step_by(PANEL);
            for (to, from) in out.chunks_exact_mut(E::STEPS).zip(elements) {
                to.iter_mut().enumerate().for_each(|(step, to)| *to = from.widen(step));
            }
        });
    }

    pub fn row_digests(&self, path: Path) -> Vec<u32> {
        let keys: Vec<u32> = (0..self.cols).map(column_key).collect();
        match self.precision {
            Precision::Fp32 => {
                self.digests(path, &keys, |word: u32, &key| fold_word(word).wrapping_mul(key))
            }
            _ if self.paired() => {
                self.digests(path, keys.as_chunks().0, |word: u32, &[first, second]| {
                    let (high, low) = (word >> 16, word & 0xffff);
                    high.wrapping_mul(first).wrapping_add(low.wrapping_mul(second))
                })
            }
            _ => self.digests(path, &keys, |half: u16, &key| u32::from(half).wrapping_mul(key)),
        }
    }

    fn digests<T: bytemuck::Pod, K>(
        &self,
        path: Path,
        keys: &[K],
        term: impl Fn(T, &K) -> u32,
    ) -> Vec<u32> {
        let mut digests = vec![[0u32; PANEL]; self.rows.div_ceil(PANEL)];
        path.run(
            #[inline(always)]
            || {
                for (panel, digest) in digests.iter_mut().enumerate() {
                    let mut sums = [0u32; PANEL];
                    let columns = self.panel::<T>(panel).as_chunks::<PANEL>().0;
                    for (column, key) in columns.iter().zip(keys) {
                        for (sum, &element) in sums.iter_mut().zip(column) {
                            *sum = sum.wrapping_add(term(element, key));
                        }
                        // The compiler would otherwise vectorise across the columns, with gathers.
                        std::hint::black_box(());
                    }
                    *digest = sums;
                }
            },
        );
        digests.as_flattened()[..self.rows].to_vec()
    }
}
