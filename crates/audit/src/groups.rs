//! Groups the tokens whose rounding errors may be the same, so that they do not count as many samples.

use std::collections::HashMap;

use tpgate_base::ids::TokenId;
use tpgate_numerics::projection::Sketch;

/// Two rows whose cosine has a square above this are nearly the same.
const ALIKE: f64 = 0.98;

/// Each list has a number for every position, which is the same within a group.
pub struct Groups {
    /// Repeats of a token are one group, whatever their inputs. The bounds on means were set so.
    pub by_token: Vec<usize>,
    /// Repeats are one group only if their inputs are nearly the same.
    pub by_input: Vec<usize>,
}

fn are_alike(a: &Sketch, b: &Sketch) -> bool {
    a.lanes.dot(b.lanes).powi(2) >= ALIKE * a.lanes.dot(a.lanes) * b.lanes.dot(b.lanes)
}

impl Groups {
    /// `inputs` are those of the last positions, and may be empty.
    pub fn of(tokens: &[TokenId], inputs: &[Sketch]) -> Self {
        let mut by_token = Vec::from_iter(tokens.iter().map(|token| token.index()));
        let mut by_input = Vec::from_iter(0..tokens.len());
        let (first, mut latest) = (tokens.len() - inputs.len(), HashMap::new());
        for position in first..tokens.len() {
            let is_alike =
                |other: &usize| are_alike(&inputs[other - first], &inputs[position - first]);
            let repeated = latest.insert(tokens[position], position).filter(is_alike);
            // Where one channel outweighs all the others, even different tokens have the same input.
            let before = (position > first).then(|| position - 1).filter(is_alike);
            by_token[position] = by_token[before.unwrap_or(position)];
            by_input[position] = by_input[before.or(repeated).unwrap_or(position)];
        }
        Self { by_token, by_input }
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
        let groups = Groups::of(&[9, 5, 6, 5, 6, 7, 8].map(TokenId), &inputs);
        assert_eq!(groups.by_token, [9, 5, 6, 5, 6, 7, 7]);
        assert_eq!(groups.by_input, [0, 1, 2, 1, 4, 5, 5]);
    }
}
