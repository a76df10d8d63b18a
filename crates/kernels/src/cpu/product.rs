//! The inner loop of the matrix product, which works on weights packed in panels.
//!
//! A panel is 16 rows of a matrix, stored column by column, so that one load gives the weights of
//! 16 outputs. Each output is one chain of fused multiply-adds from the first column to the last,
//! for every instruction set and element type.

use std::mem::MaybeUninit;

use half::{bf16, f16};

use tpgate_numerics::precision::round_bf16;

use super::{InstructionSet, Path};

pub const PANEL: usize = 16;
/// How many rows of the left operand are multiplied in one pass over a panel.
pub const TILE: usize = 6;

#[derive(PartialEq)]
pub enum ElementKind {
    F32,
    F16,
    Bf16,
    /// Two bf16 columns in one 32-bit word, with the first in the high half.
    Bf16Pair,
    /// Like `Bf16Pair`, but the left operand is packed in pairs too, for the AVX-512 bf16 dot
    /// product.
    Bf16Dot,
}

pub trait Element: bytemuck::Pod + Send + Sync {
    const KIND: ElementKind;
    /// How many elements of the left operand are multiplied by one element of this type.
    const STEPS: usize = if matches!(Self::KIND, ElementKind::Bf16Pair) { 2 } else { 1 };
    fn widen(self, step: usize) -> f32;
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct Bf16Pair(u32);

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct Bf16Dot(u32);

macro_rules! element {
    ($type:ty, $form:ident, |$value:ident, $step:pat_param| $widen:expr) => {
        impl Element for $type {
            const KIND: ElementKind = ElementKind::$form;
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
element!(Bf16Pair, Bf16Pair, |value, step| f32::from_bits(value.0 << (16 * step) & 0xffff_0000));
element!(Bf16Dot, Bf16Dot, |value, step| Bf16Pair(value.0).widen(step));

/// Packs `x` into bf16 pairs, as the left operand for `Bf16Dot`. Returns `None` if the processor
/// lacks that instruction, or if any value is not exactly representable in bf16.
pub fn pairs(path: Path, x: &[f32]) -> Option<Vec<f32>> {
    let starts_in_bf16 = x.iter().take(PANEL).all(|it| it.to_bits() & 0xffff == 0);
    if path.0 != InstructionSet::Avx512Bf16 || !starts_in_bf16 {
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

/// `x - from`, rounded to bf16. It is packed in pairs if [`pairs`] would do that.
pub fn differences(path: Path, x: &[f32], from: &[f32]) -> Vec<f32> {
    let is_paired = path.0 == InstructionSet::Avx512Bf16;
    let mut all = vec![0.0; if is_paired { x.len() / 2 } else { x.len() }];
    path.run(
        #[inline(always)]
        || {
            if !is_paired {
                return all
                    .iter_mut()
                    .zip(x)
                    .zip(from)
                    .for_each(|((it, a), b)| *it = round_bf16(a - b));
            }
            for (pair, (a, b)) in
                all.iter_mut().zip(x.as_chunks::<2>().0.iter().zip(from.as_chunks::<2>().0))
            {
                let (first, second) = (round_bf16(a[0] - b[0]), round_bf16(a[1] - b[1]));
                *pair = f32::from_bits(first.to_bits() | second.to_bits() >> 16);
            }
        },
    );
    all
}

/// Where a product's sums go.
pub enum Sums<'a> {
    Overwrite(&'a mut [f32]),
    AddTo(&'a mut [f32]),
    /// It writes every element, so a new tensor need not be cleared or copied first. The sums start from
    /// the other values if there are any, which have the same layout.
    Fill(&'a mut [MaybeUninit<f32>], Option<&'a [f32]>),
}

impl Sums<'_> {
    /// The address of the first element, and that of the value which its sum starts from.
    #[cfg(target_arch = "x86_64")]
    pub fn addresses(&mut self) -> (*mut f32, Option<*const f32>) {
        match self {
            Self::Overwrite(all) => (all.as_mut_ptr(), None),
            Self::AddTo(all) => {
                let first = all.as_mut_ptr();
                (first, Some(first.cast_const()))
            }
            Self::Fill(all, start) => (all.as_mut_ptr().cast(), start.map(<[f32]>::as_ptr)),
        }
    }

    fn len(&self) -> usize {
        match self {
            Self::Overwrite(all) | Self::AddTo(all) => all.len(),
            Self::Fill(all, start) => all.len().min(start.map_or(usize::MAX, <[f32]>::len)),
        }
    }
}

/// `c[rows][panels × 16] = a[rows][depth] · b`, each operand with its own stride.
pub struct Product<'a, E> {
    pub a: &'a [f32],
    pub a_stride: usize,
    pub b: &'a [E],
    pub b_stride: usize,
    pub c: Sums<'a>,
    pub c_stride: usize,
    pub rows: usize,
    pub panels: usize,
    /// The length of each sum, counted in elements of `b`, where a bf16 pair is one element.
    pub depth: usize,
}

/// Computes one tile of a product. Its arguments after the product are the tile's first row, its
/// first panel, and the distance between its panels.
#[cfg(target_arch = "x86_64")]
pub type TileFn<E> = unsafe fn(&mut Product<E>, usize, usize, usize);

impl<E: Element> Product<'_, E> {
    /// Computes the product tile by tile. The panels of one tile are far apart, and each panel of
    /// the next tile directly follows one of them. Memory is therefore read in a few long
    /// sequential streams, which the processor prefetches by itself.
    ///
    /// # Safety
    /// `tiles` is called with the number of rows that remain. It must return tile functions that
    /// this processor can run and that compute exactly that many rows, or `TILE` rows if more
    /// remain. Each function is paired with the number of panels that it computes, and the last of
    /// those numbers must be 1.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub unsafe fn for_each_tile<const N: usize>(
        &mut self,
        tiles: impl Fn(usize) -> [(TileFn<E>, usize); N],
    ) {
        for row in (0..self.rows).step_by(TILE) {
            let mut first = 0;
            for (tile, tile_panels) in tiles(self.rows - row) {
                let gap = (self.panels - first) / tile_panels;
                for panel in first..first + gap {
                    // SAFETY: the tile's last panel is below `first + gap * tile_panels`.
                    unsafe { tile(self, row, panel, gap) };
                }
                first += gap * tile_panels;
            }
        }
    }

    pub fn run(self, path: Path) {
        assert!(self.depth > 0 || !matches!(self.c, Sums::Fill(..)));
        if self.rows == 0 || self.panels == 0 || self.depth == 0 {
            return;
        }
        assert!((self.rows - 1) * self.a_stride + self.depth * E::STEPS <= self.a.len());
        assert!((self.panels - 1) * self.b_stride + self.depth * PANEL <= self.b.len());
        assert!((self.rows - 1) * self.c_stride + self.panels * PANEL <= self.c.len());
        assert!(E::KIND != ElementKind::Bf16Dot || path.0 == InstructionSet::Avx512Bf16);
        match path.0 {
            // SAFETY: a `Path` only exists for features that this processor has, and the slice
            // lengths were checked above.
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512 | InstructionSet::Avx512Bf16 => unsafe {
                super::avx512::product(self)
            },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2 => unsafe { super::avx2::product(self) },
            _ => self.portable(),
        }
    }

    /// The fallback without intrinsics. It is written so that the compiler can keep a panel's sums
    /// in vector registers, which it does with NEON.
    fn portable(mut self) {
        for panel in 0..self.panels {
            let columns = self.b[panel * self.b_stride..].as_chunks::<PANEL>().0;
            for row in 0..self.rows {
                let (first, mut sums) = (row * self.c_stride + panel * PANEL, [0.0; PANEL]);
                match &self.c {
                    Sums::AddTo(all) => sums.copy_from_slice(&all[first..][..PANEL]),
                    Sums::Fill(_, Some(all)) => sums.copy_from_slice(&all[first..][..PANEL]),
                    Sums::Overwrite(_) | Sums::Fill(_, None) => {}
                }
                let left =
                    self.a[row * self.a_stride..][..self.depth * E::STEPS].chunks_exact(E::STEPS);
                for (xs, column) in left.zip(columns) {
                    for (step, x) in xs.iter().enumerate() {
                        for (sum, weight) in sums.iter_mut().zip(column) {
                            *sum = x.mul_add(weight.widen(step), *sum);
                        }
                    }
                }
                match &mut self.c {
                    Sums::Overwrite(all) | Sums::AddTo(all) => {
                        all[first..][..PANEL].copy_from_slice(&sums)
                    }
                    Sums::Fill(all, _) => _ = all[first..][..PANEL].write_copy_of_slice(&sums),
                }
            }
        }
    }
}
