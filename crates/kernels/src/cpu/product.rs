//! The inner matrix product, over weights packed in panels.
//!
//! A panel is 16 rows of a matrix, stored column by column, so that one load gives the weights of
//! 16 outputs. Each output is one chain of fused multiply-adds from the first column to the last,
//! on every path and for every element type.

use half::{bf16, f16};

use super::{Level, Path};

pub const PANEL: usize = 16;
/// Rows of the left operand that one pass over a panel serves.
pub const TILE: usize = 6;

#[derive(PartialEq)]
pub enum Form {
    F32,
    F16,
    Bf16,
    /// Two columns of bf16 in a word, the earlier in the high half.
    Pair,
    /// A `Pair`, against a left operand that is packed in the same way.
    Dot,
}

pub trait Element: bytemuck::Pod + Send + Sync {
    const FORM: Form;
    /// How many columns of the left operand one element meets.
    const STEPS: usize = if matches!(Self::FORM, Form::Pair) { 2 } else { 1 };
    fn widen(self, step: usize) -> f32;
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct Pair(u32);

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct Dot(u32);

macro_rules! element {
    ($type:ty, $form:ident, |$value:ident, $step:pat_param| $widen:expr) => {
        impl Element for $type {
            const FORM: Form = Form::$form;
            #[inline(always)]
            fn widen(self, $step: usize) -> f32 {
                let $value = self;
                $widen
            }
        }
    };
}
element!(f32, F32, |value, _| value);
element!(f16, F16, |value, _| value.to_f32());
element!(bf16, Bf16, |value, _| f32::from_bits(u32::from(value.to_bits()) << 16));
element!(Pair, Pair, |value, step| f32::from_bits(value.0 << (16 * step) & 0xffff_0000));
element!(Dot, Dot, |value, step| Pair(value.0).widen(step));

/// A left operand for `Dot`, if that loses nothing and the processor can use it.
pub fn pairs(path: Path, x: &[f32]) -> Option<Vec<f32>> {
    if path.0 != Level::Avx512Bf16 {
        return None;
    }
    let mut pairs = vec![0.0; x.len() / 2];
    let all = path.run(
        #[inline(always)]
        || {
            let mut all = 0;
            for (pair, [first, second]) in pairs.iter_mut().zip(x.as_chunks().0) {
                *pair = f32::from_bits(first.to_bits() | second.to_bits() >> 16);
                all |= first.to_bits() | second.to_bits();
            }
            all
        },
    );
    (all & 0xffff == 0).then_some(pairs)
}

/// `c[rows][panels × 16] = a[rows][depth] · b`, each operand with its own stride.
pub struct Product<'a, E> {
    pub a: &'a [f32],
    pub a_stride: usize,
    pub b: &'a [E],
    pub b_stride: usize,
    pub c: &'a mut [f32],
    pub c_stride: usize,
    pub rows: usize,
    pub panels: usize,
    /// Counted in columns of `b`.
    pub depth: usize,
    /// Continue the sums already in `c`.
    pub resume: bool,
}

/// Works out some rows and panels, given the first of each and the gap between the panels.
#[cfg(target_arch = "x86_64")]
pub type Tile<E> = unsafe fn(&mut Product<E>, usize, usize, usize);

impl<E: Element> Product<'_, E> {
    /// Covers the product with tiles. A tile's panels lie far apart and the next tile's follow
    /// them, so memory is read in a few long runs, which the processor fetches ahead by itself.
    ///
    /// # Safety
    /// `tiles` is given the number of rows that are left. It must answer with tiles that this
    /// processor can run and that take so many rows, or `TILE` if there are more. Each comes with
    /// its number of panels, which falls to 1.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub unsafe fn sweep<const N: usize>(&mut self, tiles: impl Fn(usize) -> [(Tile<E>, usize); N]) {
        for row in (0..self.rows).step_by(TILE) {
            let mut first = 0;
            for (tile, taken) in tiles(self.rows - row) {
                let gap = (self.panels - first) / taken;
                for panel in first..first + gap {
                    // SAFETY: the last panel that this takes is below `first + gap * taken`.
                    unsafe { tile(self, row, panel, gap) };
                }
                first += gap * taken;
            }
        }
    }

    pub fn run(self, path: Path) {
        if self.rows == 0 || self.panels == 0 || self.depth == 0 {
            return;
        }
        assert!((self.rows - 1) * self.a_stride + self.depth * E::STEPS <= self.a.len());
        assert!((self.panels - 1) * self.b_stride + self.depth * PANEL <= self.b.len());
        assert!((self.rows - 1) * self.c_stride + self.panels * PANEL <= self.c.len());
        assert!(E::FORM != Form::Dot || path.0 == Level::Avx512Bf16);
        match path.0 {
            // SAFETY: `path` vouches for the features, and the extents were checked above.
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 | Level::Avx512Bf16 => unsafe { super::avx512::product(self) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => unsafe { super::avx2::product(self) },
            _ => self.portable(),
        }
    }

    /// Written so that the compiler keeps a panel's sums in vector registers, as it does with NEON.
    fn portable(self) {
        for panel in 0..self.panels {
            let columns = self.b[panel * self.b_stride..].as_chunks::<PANEL>().0;
            for row in 0..self.rows {
                let out = &mut self.c[row * self.c_stride + panel * PANEL..][..PANEL];
                let mut sums: [f32; PANEL] =
                    std::array::from_fn(|lane| if self.resume { out[lane] } else { 0.0 });
                let left =
                    self.a[row * self.a_stride..][..self.depth * E::STEPS].chunks_exact(E::STEPS);
                for (xs, column) in left.zip(columns) {
                    for (step, x) in xs.iter().enumerate() {
                        for (sum, weight) in sums.iter_mut().zip(column) {
                            *sum = x.mul_add(weight.widen(step), *sum);
                        }
                    }
                }
                out.copy_from_slice(&sums);
            }
        }
    }
}
