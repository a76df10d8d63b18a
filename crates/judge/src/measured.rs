//! What runs and audits both say of the checker's measurements.

use std::collections::BTreeMap;

use tpgate_base::ids::{Op, Site};
use tpgate_evidence::{
    Real,
    bounds::Comparison,
    cause::{Cause, Scaled, Setting},
    measurement::{Measurement, Phase, Stage, Statistic},
    statistic::Threshold,
};

use crate::verdict::{PlottedError, SiteErrors};

/// The worst ratio of a value to its bound, for each site and rank.
pub fn error_ratios<'a>(
    all: impl IntoIterator<Item = &'a Measurement>,
    world: usize,
    threshold: Threshold,
) -> Vec<SiteErrors> {
    let mut sites: BTreeMap<Site, Vec<Option<Real>>> = BTreeMap::new();
    for measured in all {
        let row = sites.entry(measured.site).or_insert_with(|| vec![None; world]);
        if let Some(cell) = row.get_mut(measured.rank.0) {
            *cell = Some(cell.unwrap_or_default().worse(measured.ratio(threshold)));
        }
    }
    sites.into_iter().map(|(site, ranks)| SiteErrors { site, ranks }).collect()
}

/// The largest of a request's readings at each place. Positions that are within a tenth of each
/// other count as one place.
pub fn plotted<'a>(
    all: impl IntoIterator<Item = &'a Measurement>,
    threshold: Threshold,
    time: Option<f64>,
) -> Vec<PlottedError> {
    let mut places = BTreeMap::new();
    for measured in all {
        for reading in &measured.readings {
            let (positions, over_bound) =
                ([reading.position, reading.last], measured.compare(*reading, threshold).ratio());
            let own = PlottedError { positions, time, over_bound };
            let known = places
                .entry(positions.map(|it| (10.0 * (it as f32).ln_1p()) as u32))
                .or_insert(own);
            if over_bound.exceeds(known.over_bound.0) && !known.over_bound.0.is_nan() {
                *known = own;
            }
        }
    }
    places.into_values().collect()
}

/// The smallest factor on any one rank's partial, at any one block, that would have shown. It must
/// be known for every block, but not for a rank that ran none of the tokens' experts.
pub fn smallest_fault<'a>(all: impl IntoIterator<Item = &'a Measurement>) -> Option<f32> {
    let mut sites = BTreeMap::<Site, BTreeMap<_, f32>>::new();
    for measured in all.into_iter().filter(|it| it.site.layer.is_some()) {
        let ranks = sites.entry(measured.site).or_default();
        if let Some(factor) = measured.smallest_fault {
            ranks.entry(measured.rank).and_modify(|it| *it = it.min(factor)).or_insert(factor);
        }
    }
    let each = sites.into_values().map(|ranks| ranks.into_values().reduce(f32::max));
    each.collect::<Option<Vec<f32>>>()?.into_iter().reduce(f32::max)
}

pub fn during(phase: Phase) -> &'static str {
    match phase {
        Phase::Prefill => "in prefill",
        Phase::Decode => "in decode",
        Phase::AfterCacheHit => "after a cache hit",
    }
}

/// A factor as a percentage, which is rounded up so that it promises no more than is so.
pub fn percent(factor: f32) -> String {
    let digits = if factor < 1e-3 { 2 } else { 1 };
    format!("{}%", (factor * 10f32.powi(2 + digits)).ceil() / 10f32.powi(digits))
}

/// Says by how much `what` exceeds its bound.
pub fn describe(what: &str, Comparison { reading, bound }: Comparison) -> String {
    let (value, bound) = (reading.value, Real(bound));
    let over = if reading.tokens() > 1 {
        format!(" over {} tokens", reading.tokens())
    } else {
        String::new()
    };
    let how = match reading.statistic {
        Statistic::Routing => format!(
            "is from an expert whose logit is {value} below another's, relative to the largest; a tie \
             here is at most {bound}"
        ),
        _ if !value.0.is_finite() => "is not finite".to_owned(),
        _ if value.0 == f32::MIN_POSITIVE => "has other bits than the reference's".to_owned(),
        _ if bound.0 == 0.0 => {
            format!("is off by {value}, and here must have the reference's bits")
        }
        Statistic::Error => format!("is off by {value}{over}; the bound here is {bound}"),
        Statistic::Factor => {
            let sense = if value.0 < 0.0 { "small" } else { "large" };
            format!("is {} too {sense}{over}; the bound here is {bound}", Real(value.0.abs()))
        }
        Statistic::Cause => format!(
            "is within rounding at each token, but leans one way over tokens {} to {}: by {value}, \
             where the bound is {bound}",
            reading.position, reading.last
        ),
    };
    format!("{what} {how}")
}

/// The same for a cause that was fitted to the latest tokens of several requests.
pub fn describe_pooled(what: &str, Comparison { reading, bound }: Comparison) -> String {
    let (count, value, bound) = (reading.count, reading.value, Real(bound));
    format!(
        "{what} leans one way over the latest {count} such tokens, of this request and those before it: by {value}, where the bound is {bound}"
    )
}

pub fn factor(scaled: Scaled, times: f32) -> String {
    let what = match scaled {
        Scaled::Output => "all of it".to_owned(),
        Scaled::Head(head) => format!("the output of head {head}"),
        Scaled::Expert(expert) => format!("the output of expert {expert}"),
        Scaled::ExpertsOf(_) => "what its experts add for all replicas".to_owned(),
        Scaled::Adapter => "what the adapter adds to it".to_owned(),
        Scaled::Softmax => "the softmax scale".to_owned(),
    };
    format!("{what} is {:.3} times what it should be", times + 0.0)
}

pub fn setting(setting: Setting) -> String {
    let coarser = "which is coarser than declared";
    match setting {
        Setting::RopeBase(base) => format!("rope has a base of {base}"),
        Setting::RopeRounding(to) => format!(
            "rope's frequencies were rounded to {to}, as `model.to(dtype)` rounds `inv_freq`"
        ),
        Setting::NormEpsilon(eps) => format!("the norm has an epsilon of {eps:e}"),
        Setting::Window(tokens) => format!("attention has a sliding window of {tokens} tokens"),
        Setting::NoWindow => "attention has no sliding window".to_owned(),
        Setting::NoSinks => "attention leaves out its sinks".to_owned(),
        Setting::Cache(to) => format!("the KV cache was rounded to {to}, {coarser}"),
        Setting::Weights(to) => format!("the weights were rounded to {to}, {coarser}"),
        Setting::Scale(of, times) => {
            format!("the scale of the quantised {of} is {times} times what it should be")
        }
    }
}

/// The expert that all of the blamed ranks' measurements point to.
pub fn expert<'a>(blamed: impl IntoIterator<Item = &'a Measurement>) -> Option<usize> {
    let of_one = |it: &Measurement| match it.cause {
        Some(Cause::Route { chosen, .. }) => Some(chosen),
        _ => it.expert,
    };
    blamed.into_iter().map(of_one).reduce(|first, next| first.filter(|_| first == next))?
}

/// The lines that give the cause of a breach and its expert, as far as those are known.
pub fn explain(measured: &Measurement, breach: Comparison, expert: Option<usize>) -> Vec<String> {
    let fits = |what: String| Some(format!("the cause that fits: {what}"));
    let cause = measured.cause.and_then(|cause| match cause {
        Cause::NotSummed => Some("each rank went on with its own partial".to_owned()),
        Cause::Bias(times) => {
            let is_expert = measured.site.op == Op::Moe;
            let term = if is_expert { "the shared expert" } else { "the projection's bias" };
            Some(format!("the sum has {term} {:.0} times", times.abs()))
        }
        Cause::Term(times) if times.abs() < 0.05 => {
            Some("its term is missing from the sum".to_owned())
        }
        Cause::Term(times) => Some(format!("the sum has {times:.3} times its term")),
        Cause::Route { chosen, passed_over } => {
            Some(format!("it chose expert {chosen} over expert {passed_over}"))
        }
        // The breach has said this already, or it is too small to show in three places.
        Cause::Factor(Scaled::Output, times)
            if breach.reading.statistic == Statistic::Factor
                && measured.stage != Stage::Downstream
                || (times - 1.0).abs() < 5e-4 =>
        {
            None
        }
        Cause::Factor(scaled, times) => fits(factor(scaled, times)),
        Cause::Setting(it) => fits(setting(it)),
        Cause::UpTo(_) => None,
    });
    let is_named =
        matches!(measured.cause, Some(Cause::Factor(Scaled::Expert(_), _) | Cause::Route { .. }));
    let expert =
        expert.filter(|_| !is_named).map(|it| format!("the wrong tokens are those of expert {it}"));
    cause.into_iter().chain(expert).collect()
}
