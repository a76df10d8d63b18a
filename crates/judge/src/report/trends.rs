//! The values from which the HTML report draws each case's results over the nights.

use serde_json::{Value, json};
use tpgate_base::text::printable;

use crate::verdict::{Trend, TrendPoint};

/// The size of a chart in pixels, without its margin. The template has the same.
const SIZE: (f64, f64) = (240.0, 32.0);

/// A line from 0 at the bottom to `top`. A value above that, or NaN, is drawn at the top.
fn chart(trend: &Trend, top: f64, value: impl Fn(&TrendPoint) -> Option<(f64, String)>) -> Value {
    let step = SIZE.0 / (trend.nights.len().max(2) - 1) as f64;
    let point = |(at, night): (usize, &TrendPoint)| {
        let (value, label) = value(night)?;
        let [x, y] = [at as f64 * step, SIZE.1 * (1.0 - (value / top).min(1.0))];
        let day = night.started.get(..16).unwrap_or_default().replace('T', " ");
        Some(json!({"x": x.round(), "y": y.round(), "verdict": night.verdict,
                    "said": printable(&format!("{day} UTC: {label}"))}))
    };
    trend.nights.iter().enumerate().filter_map(point).collect()
}

pub fn row(trend: &Trend) -> Value {
    let slowest = trend.nights.iter().map(|night| night.milliseconds).fold(1.0, f64::max);
    let error = |night: &TrendPoint| {
        night.error_over_bound.map(|ratio| (ratio.0.into(), format!("{ratio} of the bound")))
    };
    let time = |night: &TrendPoint| {
        (night.milliseconds > 0.0)
            .then(|| (night.milliseconds, format!("{:.0} ms", night.milliseconds)))
    };
    json!({"case": printable(&trend.case), "charts": [chart(trend, 1.0, error), chart(trend, slowest, time)]})
}
