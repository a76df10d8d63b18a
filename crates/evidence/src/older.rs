//! Brings the journal of an older run folder up to date as it is read, so that nothing else knows
//! of its format. Today's bounds are then applied to what it measured.

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Value, json};
use tpgate_base::ids::{Rank, Site};
use tpgate_numerics::precision::Precision;

use crate::{
    Event, Peaks, Real, Setup,
    cause::Cause,
    measurement::{Measurement, Reading, Stage, Statistic},
    rounding::Rounding,
};

const VERSION_1_NOTE: &str = "this run folder is of version 1, so its sketches have no key, and \
    the bits of its partials were not checked";

/// What versions 1 and 2 measured of a partial. Version 1 has only the first three fields.
#[derive(Deserialize)]
struct Parity {
    site: Site,
    subject: Rank,
    error: Peaks,
    other_bits: Option<usize>,
    phases: Option<Vec<Phase>>,
    ill_conditioned: Option<Vec<OldReading>>,
    wrong_route: Option<WrongRoute>,
    expert: Option<usize>,
}

#[derive(Deserialize)]
struct Phase {
    errors: Vec<OldReading>,
    factors: Vec<OldReading>,
    steady: OldReading,
}

#[derive(Clone, Copy, Deserialize)]
struct OldReading {
    position: usize,
    value: Real,
    yardstick: Real,
}

#[derive(Deserialize)]
struct WrongRoute {
    position: usize,
    chosen: usize,
    passed_over: usize,
    gap: Real,
}

/// Gives an object the keys of `defaults` that it lacks.
fn fill(object: Option<&mut Value>, defaults: Value) {
    if let (Some(Value::Object(object)), Value::Object(defaults)) = (object, defaults) {
        defaults.into_iter().for_each(|(key, value)| _ = object.entry(key).or_insert(value));
    }
}

impl Parity {
    fn convert(self, setup: &Setup, median: Real) -> Measurement {
        let (stage, precision) = (setup.partial_stage(self.site), setup.numerics.precision);
        let mut new = Measurement::new(self.site, stage, self.subject, self.error.rows);
        // No yardstick was measured for values that were small beside the first of these. Version 1
        // had none at all, so only what is beyond the second can be told from rounding there.
        let (assumed, largest) = match precision {
            Precision::Fp32 => (8e-6, 8e-5),
            Precision::Fp16 => (6e-4, 8e-3),
            Precision::Bf16 => (2e-3, 4e-2),
        };
        let rounding = Rounding::of_ranks(precision);
        let read = |statistic, it: OldReading, steps: f32| {
            let noise = rounding.noise(steps * it.yardstick.0).max(assumed);
            Reading::of_token(statistic, it.position, it.value.0, noise)
        };
        let peak = |(position, error): (usize, Real), noise| {
            Reading::of_token(Statistic::Error, position, error.0, noise)
        };
        if let Some(WrongRoute { position, chosen, passed_over, gap }) = self.wrong_route {
            new.readings.push(Reading::of_token(Statistic::Routing, position, gap.0, setup.tie()));
            new.cause = Some(Cause::Route { chosen, passed_over });
        }
        if stage == Stage::PartialBits {
            // Rows so small that they underflow may differ by less than this.
            let bits = self.other_bits.map(|at| (at, Real(f32::MIN_POSITIVE)));
            let wrong = self.error.first_beyond(1e-9).into_iter().chain(bits);
            new.readings.extend(wrong.map(|it| peak(it, 0.0)));
        } else {
            let noise =
                if self.site.layer.is_some() { largest } else { assumed.max(rounding.noise(0.0)) };
            new.readings.extend(self.error.peaks.iter().map(|it| peak(*it, noise)));
            // The yardsticks of fp32 were measured with steps that were about 40 times smaller.
            let apart = self.ill_conditioned.into_iter().flatten();
            new.readings.extend(apart.map(|it| read(Statistic::Error, it, 40.0)));
        }
        let phases = self.phases.unwrap_or_default();
        for phase in &phases {
            new.readings.extend(phase.factors.iter().map(|it| read(Statistic::Factor, *it, 1.0)));
            new.readings.extend(phase.errors.iter().map(|it| read(Statistic::Error, *it, 1.0)));
        }
        new.readings.sort_by_key(|reading| reading.position);
        // A mean factor had a yardstick of its own, so it is held to the bound of a single value.
        new.readings.extend(phases.iter().map(|it| read(Statistic::Factor, it.steady, 1.0)));
        // The median had none, and was never expected to need one.
        let first = self.error.first_beyond(median.0 / 2.0);
        let first = first.filter(|_| stage == Stage::Partial && new.rows >= 8);
        new.readings.extend(first.map(|(position, _)| peak((position, median), assumed)));
        Measurement { expert: self.expert, ..new }
    }
}

/// Reads one line. `setup` is that of the journal's latest model.
pub fn convert(line: &str, version: u32, setup: Option<&Setup>) -> Result<Event> {
    let mut event: Value = serde_json::from_str(line)?;
    for (pointer, defaults) in [
        ("/model/setup", json!({"sketch_key": "0".repeat(16), "reduce_precision": "fp32"})),
        ("/model/setup", json!({"expert_parallel": false, "sum_order_varies": false, "cases": 1})),
        ("/case", json!({"golden_config_differences": []})),
        ("/case/oracle", json!({"no_thinking": false, "only_start": false})),
        ("/receipt", json!({"kv_rows_used": []})),
        ("/window", json!({"routing": [], "dispatch": []})),
    ] {
        fill(event.pointer_mut(pointer), defaults);
    }
    for pointer in ["/window/parity", "/review/parity"] {
        if let Some((Value::Array(all), setup)) = event.pointer_mut(pointer).zip(setup) {
            for old in all {
                let median = Real::deserialize(&old["error"]["median"])?;
                *old = json!(Parity::deserialize(&*old)?.convert(setup, median));
            }
        }
    }
    let mut event = Event::deserialize(event)?;
    if let (Event::Model(model), 1) = (&mut event, version) {
        model.notes.push(VERSION_1_NOTE.to_owned());
        if model.setup.numerics.precision != Precision::Fp32 && !model.setup.promises_same_bits() {
            model.parity_unchecked = Some("a run folder of version 1 has no yardsticks".to_owned());
        }
    }
    Ok(event)
}
