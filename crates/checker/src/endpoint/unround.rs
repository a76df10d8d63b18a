//! Takes the last rounding of a server's logits out of their errors.
//!
//! GPT-2's logits are near -100, where bf16 has steps of 0.5. That is several times all its other
//! rounding, and would hide a fault.

/// For normal errors with deviation `s` before a rounding in steps of `w`, the mean square of how
/// far they reach beyond half a step is this times `s³ / w`.
const REACH: f32 = 0.53;

/// Rounding may make all of a position's logits this many times as large. It was 1.05 in GPT-2.
const MOST_SHIFT: f32 = 1.25;

/// The step between the values at this logit, of a type with this roundoff.
pub fn step(roundoff: f32, logit: f32) -> f32 {
    2.0 * roundoff * logit.abs().max(f32::MIN_POSITIVE).log2().floor().exp2()
}

/// Half the step of each of the server's logits, of which the first have these `errors`.
///
/// Logprobs do not show a shift of all logits, which may have given the largest ones the next
/// exponent. Those get its step if they are whole such steps apart.
pub fn half_steps(roundoff: f32, expected: &[f32], errors: &[f32]) -> Vec<f32> {
    let got = |at: usize| expected[at] + errors.get(at).unwrap_or(&0.0);
    let mut order = Vec::from_iter(0..expected.len());
    order.sort_by(|a, b| got(*b).abs().total_cmp(&got(*a).abs()));
    let (mut halves, mut may_be_next) = (vec![0.0; expected.len()], true);
    for &at in &order {
        let [own, next] = [1.0, MOST_SHIFT].map(|by| step(roundoff, by * expected[at]));
        let steps = (got(at) - got(order[0])) / next;
        may_be_next &= errors.len() < expected.len() || (steps - steps.round()).abs() < 0.25;
        halves[at] = if may_be_next { next / 2.0 } else { own / 2.0 };
    }
    halves
}

/// The sum of the squares of how far errors reach beyond `halves`, once `shift` is taken off them.
fn excess(errors: &[f32], halves: &[f32], shift: f32) -> f32 {
    let beyond = errors.iter().zip(halves).map(|(it, half)| (it - shift).abs() - half);
    beyond.map(|it| if it < 0.0 { 0.0 } else { it * it }).sum()
}

/// The least length that errors can have had before a rounding that moves each by up to `halves`.
pub fn least_length(errors: &[f32], halves: &[f32]) -> f32 {
    excess(errors, halves, 0.0).sqrt()
}

/// An estimate of the same length, for errors that are known only up to a constant.
pub fn likely_length(errors: &[f32], halves: &[f32]) -> f32 {
    let largest = errors.iter().fold(0.0, |most: f32, it| most.max(it.abs()));
    let (mut low, mut high) = (-largest, largest);
    for _ in 0..24 {
        let third = (high - low) / 3.0;
        match excess(errors, halves, low + third) < excess(errors, halves, high - third) {
            true => high -= third,
            false => low += third,
        }
    }
    let (count, least) = (errors.len() as f32, excess(errors, halves, (low + high) / 2.0));
    let step = 2.0 * halves.iter().sum::<f32>() / count;
    let likely = (least / count * step / REACH).cbrt() * count.sqrt();
    if likely > least.sqrt() { likely } else { least.sqrt() }
}

#[cfg(test)]
mod tests {
    use tpgate_numerics::seeded::SplitMix64;

    use super::*;

    /// The mean estimate of a normal error's deviation, from 20 logits near -100 in bf16.
    fn estimated(deviation: f32) -> f32 {
        let random = &mut SplitMix64(1);
        let mut row = || {
            let error = |_| {
                let own = -100.0 + 10.0 * random.unit();
                let normal = (0..12).map(|_| random.unit()).sum::<f32>() - 6.0;
                ((own + deviation * normal) * 2.0).round() / 2.0 - own + 3.0
            };
            let halves = [step(1.0 / 256.0, -100.0) / 2.0; 20];
            likely_length(&Vec::from_iter((0..20).map(error)), &halves) / 20f32.sqrt()
        };
        (0..500).map(|_| row()).sum::<f32>() / 500.0
    }

    #[test]
    fn rounding_alone_leaves_nothing_and_an_error_far_below_a_step_still_shows() {
        assert!(estimated(0.0) < 1e-4 && estimated(0.03) < 0.015);
        for deviation in [0.1, 0.3, 3.0] {
            let share = estimated(deviation) / deviation;
            assert!((0.6..1.0).contains(&share), "{deviation}: {share}");
        }
    }

    #[test]
    fn logits_that_a_shift_took_to_the_next_exponent_have_its_step() {
        let expected = [-29.0, -29.4, -30.3, -30.9];
        let halves = |got: [f32; 4]| {
            let errors = Vec::from_iter(got.iter().zip(expected).map(|(got, it)| got + 2.0 - it));
            half_steps(1.0 / 256.0, &expected, &errors)
        };
        assert_eq!(halves([-31.0, -31.375, -32.25, -33.0]), [0.0625, 0.0625, 0.125, 0.125]);
    }

    #[test]
    fn nan_stays_nan() {
        for length in [least_length, likely_length] {
            assert!(length(&[0.0, f32::NAN, 0.1], &[0.25; 3]).is_nan());
        }
    }
}
