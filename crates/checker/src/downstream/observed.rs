//! What is kept of one pass at one view, until its yardstick is known.

use std::ops::Range;

use tpgate_base::ids::Site;
use tpgate_evidence::{cause::Setting, statistic::Along};

use super::Part;
use crate::{
    ByRank,
    groups::Groups,
    sample::{MIN_NORM, Sample, dot},
};

/// One token's error over a whole view. All of it is relative to the norm of the expected row.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Token {
    pub error: f32,
    /// For each direction, its dot product with the error and that with itself.
    pub products: Vec<[f32; 2]>,
}

impl Token {
    /// `size` is the norm of the expected row.
    pub fn of(error: &[f32], directions: &[Vec<f32>], size: f32) -> Self {
        let square = f64::from(size).max(MIN_NORM).powi(2);
        let of_one = |it: &Vec<f32>| [dot(error, it), dot(it, it)].map(|it| (it / square) as f32);
        let error = (dot(error, error) / square).sqrt() as f32;
        Self { error, products: directions.iter().map(of_one).collect() }
    }

    /// A token that rounding moves far must not outweigh the others, so each is measured in units
    /// of its own error, or of one `rounding` if that is more.
    pub fn along(&self, direction: usize, group: usize, rounding: f32) -> Along {
        let scale = f64::from(self.error.max(rounding)).powi(2).recip();
        let [error, direction] = self.products[direction].map(|it| f64::from(it) * scale);
        Along::new(group, error, direction).by_angle(1.0, 1.0)
    }

    /// Its squared error in those units.
    pub fn square(&self, rounding: f32) -> f64 {
        f64::from(self.error / self.error.max(rounding)).powi(2)
    }
}

pub struct Observed {
    /// The position of the first token.
    pub first: usize,
    pub tokens: Vec<Token>,
    /// The samples of each part.
    pub samples: ByRank<Sample>,
    /// For two parts that have the same columns, how the second differs from the first.
    pub copies: Vec<([usize; 2], Vec<Sample>)>,
    pub groups: Groups,
    /// For a wrong setting of the first block, each token that it was tried on, with its position.
    pub settings: Vec<(Setting, Vec<(usize, Token)>)>,
    /// For each block of experts before the view, those that no token went to.
    pub unreached: Vec<(Site, Vec<usize>)>,
}

impl Observed {
    pub fn new(parts: &[Part], first: usize) -> Self {
        let copy = |(at, own): (usize, &Part)| {
            Some(([parts[..at].iter().position(|it| it.columns == own.columns)?, at], Vec::new()))
        };
        let (copies, samples) =
            (parts.iter().enumerate().filter_map(copy).collect(), vec![Vec::new(); parts.len()]);
        Self {
            first,
            tokens: Vec::new(),
            samples,
            copies,
            groups: Groups::of(first, &[], &[]),
            settings: Vec::new(),
            unreached: Vec::new(),
        }
    }

    /// Adds the next tokens. `rows` are the engine's and the reference's, and `of_parts` has the
    /// engine's for each of the `parts`. Each of the `directions` has rows like those, and is
    /// followed by a direction for each of the `scaled` parts.
    pub fn add(
        &mut self,
        parts: &[Part],
        scaled: &[Part],
        rows: [&[f32]; 2],
        of_parts: &[&[f32]],
        directions: &[&[f32]],
    ) {
        let width = parts.iter().map(|it| it.columns.end).max().unwrap_or(1);
        for (row, (got, expected)) in
            rows[0].chunks_exact(width).zip(rows[1].chunks_exact(width)).enumerate()
        {
            let position = self.first + self.tokens.len();
            let of_part = |at: usize| {
                &of_parts[at][row * parts[at].columns.len()..][..parts[at].columns.len()]
            };
            for (at, part) in parts.iter().enumerate() {
                self.samples[at].push(Sample::of_rows(
                    position,
                    of_part(at),
                    &expected[part.columns.clone()],
                ));
            }
            for ([first, second], samples) in &mut self.copies {
                samples.push(Sample::of_rows(position, of_part(*second), of_part(*first)));
            }
            let error = Vec::from_iter(got.iter().zip(expected).map(|(got, it)| got - it));
            let square = dot(expected, expected).max(MIN_NORM * MIN_NORM);
            let relative = |products: [f64; 2]| products.map(|it| (it / square) as f32);
            let of_block = |all: &&[f32]| {
                let own = &all[row * width..][..width];
                relative([dot(&error, own), dot(own, own)])
            };
            // A rank's own rows count, since it may hold a copy of another's.
            let of_scaled = |(at, part): (usize, &Part)| {
                let own = &expected[part.columns.clone()];
                let got = if at < parts.len() { of_part(at) } else { &got[part.columns.clone()] };
                relative([dot(got, own) - dot(own, own), dot(own, own)])
            };
            let products =
                directions.iter().map(of_block).chain(scaled.iter().enumerate().map(of_scaled));
            self.tokens.push(Token {
                error: (dot(&error, &error) / square).sqrt() as f32,
                products: products.collect(),
            });
        }
    }

    /// Whether enough of some tokens are far enough off that wrong settings are worth trying on them.
    pub fn is_far(&self, at: Range<usize>, rounding: f32) -> bool {
        4 * self.tokens_at(&at).filter(|it| it.1.error > 3.0 * rounding).count() >= at.len()
    }

    /// `rows` are the engine's, the reference's and those with the setting, from position `first` on.
    pub fn add_setting(&mut self, setting: Setting, first: usize, rows: [&[f32]; 3], width: usize) {
        let token = |row: usize| {
            let [got, expected, moved] = rows.map(|it| &it[row * width..][..width]);
            let [error, change] =
                [got, moved].map(|it| Vec::from_iter(it.iter().zip(expected).map(|(a, b)| a - b)));
            (first + row, Token::of(&error, &[change], dot(expected, expected).sqrt() as f32))
        };
        let tokens = (0..rows[0].len() / width).map(token);
        match self.settings.iter_mut().find(|it| it.0 == setting) {
            Some((_, all)) => all.extend(tokens),
            None => self.settings.push((setting, tokens.collect())),
        }
    }

    pub fn tokens_at(&self, at: &Range<usize>) -> impl Iterator<Item = (usize, &Token)> + Clone {
        at.clone().zip(&self.tokens[at.start - self.first..at.end - self.first])
    }

    /// The sum of some tokens' squared errors, and what rounding could make of it, in the units of
    /// [`Token::along`].
    pub fn squares(&self, at: &Range<usize>, rounding: f32) -> [f64; 2] {
        let mut sums = [0.0; 2];
        for (position, token) in self.tokens_at(at) {
            let parts = self.samples.iter().map(|it| it[position - self.first].noise.powi(2));
            let unit = token.error.max(rounding).powi(2);
            sums[0] += token.square(rounding);
            sums[1] += f64::from((parts.sum::<f32>() / self.samples.len() as f32 / unit).min(1.0));
        }
        sums
    }
}
