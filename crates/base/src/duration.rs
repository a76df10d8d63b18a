//! Parses durations given on the command line.

use std::time::Duration;

use jiff::SignedDuration;

/// Longer times are refused, so that adding one to the clock cannot overflow.
const MAX: Duration = Duration::from_secs(1_000_000_000);

/// Reads a number of seconds, or a time with units such as `90s`, `1.5h` or `1h30m`.
pub fn parse(text: &str) -> Option<Duration> {
    let duration = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok()?,
        // Shell arithmetic prints a half as `.5`, and jiff needs a digit before the point.
        Err(_) if text.starts_with('.') => parse(&format!("0{text}"))?,
        Err(_) => text.parse::<SignedDuration>().ok()?.try_into().ok()?,
    };
    (duration < MAX).then_some(duration)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_seconds_or_has_units() {
        let seconds = |text| parse(text).map(|time| time.as_secs_f64());
        for (text, wanted) in [
            ("0.5", 0.5),
            ("1e2", 100.0),
            ("0s", 0.0),
            ("90s", 90.0),
            ("45m", 2700.0),
            ("1.5h", 5400.0),
            (".5h", 1800.0),
            ("1h30m", 5400.0),
        ] {
            assert_eq!(seconds(text), Some(wanted), "{text}");
        }
        for text in ["", "s", "-1", "-1m", "nan", "inf", "1e12", "soon"] {
            assert_eq!(seconds(text), None, "{text}");
        }
    }
}
