//! Groups the tokens whose rounding errors may be the same, so that they do not count as many
//! samples.

use std::collections::HashMap;

use tpgate_base::ids::TokenId;
use tpgate_numerics::projection::Sketch;

/// Two rows whose cosine has a square above this are nearly the same.
const ALIKE: f64 = 0.98;

/// Each list has a number for every position from `first` on, which is the same within a group.
pub struct Groups {
    first: usize,
    by_token: Vec<usize>,
    by_input: Vec<usize>,
}

fn are_alike(a: &Sketch, b: &Sketch) -> bool {
    a.lanes.dot(b.lanes).powi(2) >= ALIKE * a.lanes.dot(a.lanes) * b.lanes.dot(b.lanes)
}

impl Groups {
    /// Groups the tokens from position `first` on. Without `inputs`, all repeats are taken to be
    /// alike.
    pub fn of(first: usize, tokens: &[TokenId], inputs: &[Sketch]) -> Self {
        let mut by_token = Vec::from_iter(tokens.iter().map(|token| token.index()));
        let mut by_input =
            if inputs.is_empty() { by_token.clone() } else { (0..tokens.len()).collect() };
        let mut latest = HashMap::new();
        for (row, input) in inputs.iter().enumerate() {
            let is_alike = |other: &usize| are_alike(&inputs[*other], input);
            let repeated = latest.insert(tokens[row], row).filter(is_alike);
            // Where one channel outweighs all the others, even different tokens have the same
            // input.
            let before = row.checked_sub(1).filter(is_alike);
            by_token[row] = by_token[before.unwrap_or(row)];
            by_input[row] = by_input[before.or(repeated).unwrap_or(row)];
        }
        Self { first, by_token, by_input }
    }

    /// Repeats of a token are one group, whatever their inputs. The bounds on means were set so.
    pub fn by_token(&self, position: usize) -> usize {
        self.by_token[position - self.first]
    }

    /// Repeats are one group only if their inputs are nearly the same.
    pub fn by_input(&self, position: usize) -> usize {
        self.by_input[position - self.first]
    }

    /// A quantiser gives the same error to inputs that are several percent apart. So this also joins
    /// the repeats of a token that follow the same token, whatever their inputs.
    pub fn join_repeats(&mut self, tokens: &[TokenId]) {
        let mut earliest = HashMap::new();
        for (row, pair) in (1..).zip(tokens.windows(2)) {
            self.by_input[row] = *earliest.entry(pair).or_insert(self.by_input[row]);
        }
    }

    /// Makes all tokens one group.
    pub fn join(&mut self) {
        self.by_token.fill(0);
        self.by_input.fill(0);
    }
}

#[cfg(test)]
mod tests {
    use tpgate_numerics::projection::Projection;

    use super::*;

    #[test]
    fn tokens_are_grouped_if_they_repeat_or_one_channel_makes_them_alike() {
        let (x, y, z) = ([1.0, 0.0, 0.0], [0.0, 1.0, 0.0], [0.0, 0.0, 1.0]);
        let rows = [x, y, x, z, [2000.0, 1.0, 0.0], [-2000.0, 0.0, 1.0]];
        let inputs = rows.map(|row| Projection::new(1, 3).sketch(&row));
        let mut groups = Groups::of(1, &[5, 6, 5, 6, 7, 8].map(TokenId), &inputs);
        assert!((1..7).map(|at| groups.by_token(at)).eq([5, 6, 5, 6, 7, 7]));
        assert!((1..7).map(|at| groups.by_input(at)).eq([0, 1, 0, 3, 4, 4]));
        groups.join_repeats(&[5, 6, 5, 6, 7, 8].map(TokenId));
        assert!((1..7).map(|at| groups.by_input(at)).eq([0, 1, 0, 1, 4, 4]));
        groups.join();
        assert_eq!([groups.by_token(6), groups.by_input(6)], [0, 0]);
    }
}
