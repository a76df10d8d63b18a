//! The values from which the HTML report plots errors against their position and their time.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::verdict::{PlottedError, Verdict};

/// The size of a plot in pixels, without its margins. The template has the same.
const SIZE: (f64, f64) = (480.0, 120.0);
/// The vertical axis is logarithmic, from a hundredth of the bound to ten times the bound.
const DECADES: (f64, f64) = (-2.0, 1.0);
/// Marks that are nearer than this many pixels are drawn once.
const GRID: f64 = 3.0;

/// NaN is drawn at the top.
fn height(error: &PlottedError) -> f64 {
    let decade =
        f64::from(error.over_bound.0.max(if error.over_bound.0.is_nan() { 1e9 } else { 0.0 }))
            .log10();
    SIZE.1 * (DECADES.1 - decade.clamp(DECADES.0, DECADES.1)) / (DECADES.1 - DECADES.0)
}

/// Each error comes with its two ends, from 0 to 1. The plot has a path for those within their bounds
/// and one for the others.
fn plot<'a>(
    id: &str,
    errors: impl Iterator<Item = ([f64; 2], &'a PlottedError)>,
    ticks: Vec<(f64, String)>,
) -> Value {
    let snap = |pixels: f64| ((pixels / GRID).round() * GRID) as u32;
    let mut marks = BTreeMap::new();
    for (ends, error) in errors {
        let [first, last] = ends.map(|it| snap(it * SIZE.0));
        let end = marks
            .entry((error.over_bound.exceeds(1.0), snap(height(error)), first))
            .or_insert(last);
        *end = last.max(*end);
    }
    let path = |is_beyond: bool| {
        let own = marks.iter().filter(|it| it.0.0 == is_beyond);
        String::from_iter(own.map(|((_, y, first), last)| format!("M{first} {y}H{last}")))
    };
    let ticks =
        Vec::from_iter(ticks.into_iter().map(|(at, label)| json!([(at * SIZE.0).round(), label])));
    json!({"id": id, "within": path(false), "beyond": path(true), "ticks": ticks})
}

pub fn clock(seconds: f64) -> String {
    let time = jiff::Timestamp::from_second(seconds as i64).unwrap_or_default();
    time.strftime("%m-%d %H:%M:%S").to_string()
}

pub fn of(verdict: &Verdict) -> Vec<Value> {
    let all = || verdict.cases.iter().flat_map(|it| &it.errors);
    let Some(last) = all().map(|it| it.positions[1]).max() else { return Vec::new() };
    let across = |position: usize| (position as f64).ln_1p() / (last.max(1) as f64).ln_1p();
    let ticks = [0]
        .into_iter()
        .chain((1..8).map(|it| 10usize.pow(it)))
        .filter(|it| across(*it) < 0.9)
        .chain([last.max(1)]);
    let ticks = ticks.map(|it| (across(it), it.to_string())).collect();
    let mut plots = vec![plot("position", all().map(|it| (it.positions.map(across), it)), ticks)];

    let times = all().filter_map(|it| it.time);
    if let Some((first, last)) = times.clone().reduce(f64::min).zip(times.reduce(f64::max)) {
        let span = (last - first).max(1.0);
        // A request has one mark, which is that of its largest error.
        let requests =
            verdict.cases.iter().flat_map(|it| it.errors.chunk_by(|a, b| a.time == b.time));
        let worst =
            requests.filter_map(|it| it.iter().min_by(|a, b| height(a).total_cmp(&height(b))));
        let marks = worst.filter_map(|it| Some(([(it.time? - first) / span; 2], it)));
        plots.push(plot(
            "time",
            marks,
            [0.0, 0.5, 1.0].map(|at| (at, clock(first + at * span))).into(),
        ));
    }
    plots
}
